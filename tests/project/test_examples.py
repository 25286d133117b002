"""The examples, the benchmarks and the leak check do what they say."""

import re
from pathlib import Path

from tests.support import scripts

ROOT = Path(__file__).parents[2]


def test_the_recovery_example():
    printed = scripts.run(ROOT / "examples" / "recover.py")
    assert re.findall(r"^\d -> (\d+)$", printed, re.M) == ["0", "10", "20", "30", "40", "50"]
    assert re.search(r"its actor Stage .* died\n(.*\n)*3 -> 30", printed)


NOTICE_IN_MID_LINE = """
import io, os, signal, sys
from tests.support import leaks

@ray.remote(max_retries=0)
def die():
    os.kill(os.getpid(), signal.SIGKILL)

sys.stderr = io.StringIO()
print("one", end=" ", flush=True)
ray.wait([die.remote()])
leaks.eventually(lambda: "(raylet)" in sys.stderr.getvalue())
print("line")
"""


def test_rays_notices_stay_out_of_what_a_program_prints(local_cluster, tmp_path):
    for start in (scripts.OWN_RAY, scripts.joining(local_cluster)):
        assert scripts.run(scripts.write(tmp_path, start, NOTICE_IN_MID_LINE)) == "one line\n"


def test_the_benchmarks_run_both_engines():
    printed = scripts.run("-m", "benchmarks", "small", "--rounds=1", "--seconds=0.05", cwd=ROOT)
    assert len(re.findall(r"\| +[\d.]+ [µm]s \| +[\d.]+ [µm]s \| +[\d.]+x \|", printed)) == 3
