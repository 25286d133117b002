"""Every interleaving of a small model of the ring's protocol, checked by spin."""

import re
from pathlib import Path

import pytest

from .tools import require, run

MODEL = Path(__file__).with_name("ring.pml")

# All of it at once has too many states, so each scene enlarges one part.
SCENES = {
    "one_reader": "READERS=1 BYSTANDERS=0",
    "three_sleepers_on_a_notifier": "READERS=1 BYSTANDERS=2 BLOCKS=0 SWEEPS=0",
    "two_readers_wake_the_writer": "READERS=2 BYSTANDERS=0 BLOCKS=0 SWEEPS=0",
    "two_readers_lease": "READERS=2 BYSTANDERS=0 SLEEPS=0 SWEEPS=0",
    "two_readers_leave": "READERS=2 BYSTANDERS=0 SLEEPS=0 MESSAGES=2",
}

STUCK = "invalid end state"
SLOT = r"assertion violated .*slot_number"
BLOCK = r"assertion violated \(contents"
LEAK = r"assertion violated .*finished"

# The scene that must show each fault, and how.
FAULTS = {
    "CHECK_BEFORE_ARM": ("two_readers_wake_the_writer", STUCK),
    "WAKE_BEFORE_PUBLISH": ("two_readers_wake_the_writer", STUCK),
    "SLEEPER_CLEARS_FLAG": ("three_sleepers_on_a_notifier", STUCK),
    "SHARED_SUBSCRIPTION": ("three_sleepers_on_a_notifier", STUCK),
    "PUBLISH_BEFORE_FILL": ("two_readers_wake_the_writer", SLOT),
    "CONSUME_BEFORE_READ": ("two_readers_wake_the_writer", SLOT),
    "IGNORE_LAST_READER": ("two_readers_wake_the_writer", SLOT),
    "RELEASE_BEFORE_READ": ("two_readers_lease", BLOCK),
    "WRITE_WHILE_SHARED": ("two_readers_lease", BLOCK),
    "HOLD_BEFORE_PRESENCE": ("two_readers_leave", BLOCK),
    "NO_PUNCH_AT_RELEASE": ("two_readers_leave", LEAK),
}


def search(folder, switches, optimization):
    require("spin", "gcc")
    run("spin", *(f"-D{switch}" for switch in switches), "-a", MODEL, cwd=folder, check=True)
    flags = ["-w", optimization, "-DSAFETY", "-DNOFAIR", "-DMEMLIM=2000"]
    run("gcc", *flags, "pan.c", "-o", "pan", cwd=folder, check=True)
    return run(folder / "pan", "-n", "-w22", cwd=folder).stdout


@pytest.mark.parametrize(
    "scene",
    [pytest.param(name, marks=() if name == "one_reader" else pytest.mark.long) for name in SCENES],
)
def test_the_protocol_holds_in_every_interleaving(tmp_path, scene):
    report = search(tmp_path, SCENES[scene].split(), "-O1")
    print(report)
    assert "errors: 0" in report
    assert not re.search("not completed|depth too small|reached -DMEMLIM|out of memory", report)


@pytest.mark.long
@pytest.mark.parametrize("fault", FAULTS)
def test_a_broken_protocol_is_caught(tmp_path, fault):
    scene, symptom = FAULTS[fault]
    report = search(tmp_path, [*SCENES[scene].split(), fault], "-O0")
    assert re.search(f"pan:1: {symptom}", report), report


def test_every_fault_in_the_model_is_tried():
    switches = re.findall(r"#ifdef (\w+)|defined\((\w+)\)", MODEL.read_text())
    assert set(map("".join, switches)) == set(FAULTS)
