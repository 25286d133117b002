"""Runs the real `tensorwire doctor`, and reads its findings."""

import json
import os
import subprocess
import sys
from pathlib import Path

from tests.support import scripts

TENSORWIRE = Path(sys.executable).with_name("tensorwire")
#: Stand-ins for the libraries that are slow to import, where a test is not about them.
NO_TORCH = "import sys\nsys.modules['torch'] = None\n"
NO_RAY = NO_TORCH + "sys.modules['ray'] = None\n"


def environment(folder=None, **variables):
    """Modules in `folder` take the place of the installed ones."""
    path = os.pathsep.join(filter(None, [folder and str(folder), os.environ["PYTHONPATH"]]))
    ours = ("TENSORWIRE_", "RAY_CGRAPH_", "NCCL_", "NO_COLOR")
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    return {**inherited, "PYTHONPATH": path, **variables}


def modules(folder, **sources):
    for name, source in sources.items():
        scripts.write(folder, source, name=f"{name}.py")
    return folder


def command(*words, env=None, before=":", **options):
    shell = ["bash", "-c", f'{before}; exec "$@"', "-", TENSORWIRE, *words]
    done = subprocess.run(
        shell, capture_output=True, text=True, env=env or environment(), timeout=280, **options
    )
    assert "Traceback" not in done.stdout + done.stderr
    return done


def doctor(*words, **options):
    """The findings by place and check, after the checks that hold for every run."""
    done = command("doctor", "--json", *words, **options)
    report, places = json.loads(done.stdout), {}
    for finding in report["findings"]:
        assert finding["check"] not in places.setdefault(finding["place"], {}), done.stdout
        places[finding["place"]][finding["check"]] = finding
        assert bool(finding["advice"]) == (finding["status"] != "ok")
    has_failure = any(finding["status"] == "failed" for finding in report["findings"])
    assert (done.returncode, done.stderr) == (int(has_failure), "")
    assert (report["status"] == "failed") == has_failure
    return places


def local(*words, **options):
    (findings,) = doctor(*words, **options).values()
    return findings


def troubles(findings):
    return {check: found["status"] for check, found in findings.items() if found["status"] != "ok"}


def expect(finding, status, *texts):
    assert finding["status"] == status, finding
    assert all(text in f"{finding['summary']} {finding['advice']}" for text in texts), finding
