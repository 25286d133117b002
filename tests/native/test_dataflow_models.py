"""Every interleaving of small models of credit and of reservations, checked by spin."""

import functools
import re
from pathlib import Path

import pytest

from .tools import require, run

SCENES = [
    ("credit", "DIAMOND"),
    ("credit", "LOOP"),
    ("reservation", "NESTED"),
    ("reservation", "TRIANGLE"),
]

STUCK = "invalid end state"

# The model and scene that must show each missing rule, and how.
FAULTS = {
    "NO_ITEM_LIMIT": ("credit", "DIAMOND", r"assertion violated .*q_len"),
    "NO_BYTE_LIMIT": ("credit", "DIAMOND", r"assertion violated .*sent_bytes"),
    "NO_CREDIT_FOR_ITEMS": ("credit", "DIAMOND", STUCK),
    "NO_CREDIT_FOR_BYTES": ("credit", "DIAMOND", STUCK),
    "NO_CREDIT_AT_STOP": ("credit", "DIAMOND", STUCK),
    "NO_EXTRA_ITEM": ("credit", "LOOP", STUCK),
    "NO_EXTRA_BYTES": ("credit", "LOOP", STUCK),
    "NO_VOTE": ("reservation", "NESTED", STUCK),
    "NO_COMMON_ORDER": ("reservation", "NESTED", STUCK),
    "NO_SINGLE_RESERVATION": ("reservation", "TRIANGLE", STUCK),
    "NO_REFUSAL": ("reservation", "NESTED", STUCK),
    "NO_ENTRY_ONCE_CANCELLED": ("reservation", "NESTED", r"assertion violated .*outcome"),
}


def source(model):
    return Path(__file__).with_name(f"{model}.pml")


@pytest.fixture(scope="module")
def search(tmp_path_factory):
    """Each model is compiled once, and reads its switches from the environment."""
    require("spin", "gcc")

    @functools.cache
    def build(model):
        folder = tmp_path_factory.mktemp(model)
        run("spin", "-a", source(model), cwd=folder, check=True)
        flags = ["-w", "-DSAFETY", "-DNOFAIR", "-DMEMLIM=2000"]
        run("gcc", *flags, "pan.c", "-o", "pan", cwd=folder, check=True)
        return folder

    def search(model, *switches):
        folder = build(model)
        return run(folder / "pan", "-n", "-w20", cwd=folder, env=dict.fromkeys(switches, "")).stdout

    return search


@pytest.mark.parametrize(("model", "scene"), SCENES)
def test_the_protocol_holds_in_every_interleaving(search, model, scene):
    report = search(model, scene)
    print(report)
    assert "errors: 0" in report
    assert not re.search("not completed|depth too small|reached -DMEMLIM|out of memory", report)


@pytest.mark.parametrize("fault", FAULTS)
def test_every_rule_is_needed(search, fault):
    model, scene, symptom = FAULTS[fault]
    report = search(model, scene, fault)
    assert re.search(f"pan:1: {symptom}", report), report


def test_every_fault_in_the_models_is_tried():
    text = "".join(source(model).read_text() for model, _ in SCENES)
    assert set(re.findall(r'getenv\("(NO_\w+)"\)', text)) == set(FAULTS)
