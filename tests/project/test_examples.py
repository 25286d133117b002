"""The examples and the benchmarks do what they say."""

import re
from pathlib import Path

import pytest

from tests.support import scripts

ROOT = Path(__file__).parents[2]


@pytest.mark.long
def test_the_recovery_example(local_cluster):
    printed = scripts.run_on(local_cluster, ROOT / "examples" / "recover.py")
    assert re.findall(r"^\d -> (\d+)$", printed, re.M) == ["0", "10", "20", "30", "40", "50"]
    assert re.search(r"its actor Stage .* died\n(.*\n)*3 -> 30", printed)


def cartpole_scores(ray, *flags):
    printed = scripts.run_on(ray, ROOT / "examples" / "cartpole.py", *flags)
    assert "episodes have the same score in a single process" in printed
    return [float(score) for score in re.findall(r"mean score +([\d.]+)", printed)]


@pytest.mark.long
def test_cartpole_plays_the_episodes_that_one_process_plays(local_cluster):
    scores = cartpole_scores(local_cluster, "--updates=3", "--episodes=4")
    assert len(set(scores)) == 3 and min(scores) >= 8  # the pole cannot fall sooner


@pytest.mark.long
def test_cartpole_learns(local_cluster):
    scores = cartpole_scores(local_cluster)
    assert scores[-1] > 5 * scores[0]


@pytest.mark.long
def test_ppo_reaches_its_return_and_the_slow_worker_holds_up_nobody(local_cluster):
    printed = scripts.run_on(local_cluster, ROOT / "examples" / "cartpole_ppo.py")
    assert float(re.search(r"mean return is ([\d.]+)", printed)[1]) >= 400
    slow, *others = map(int, re.findall(r"played ([\d]+) episodes", printed))
    assert len(others) == 2 and 0 < slow < min(others)


@pytest.mark.long
def test_ppo_stops_at_its_goal(local_cluster):
    flags = ("--episodes=80", "--workers=2", "--goal=1")
    printed = scripts.run_on(local_cluster, ROOT / "examples" / "cartpole_ppo.py", *flags)
    assert re.search(r"mean return is [\d.]+, after 20 episodes", printed)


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


def test_rays_notices_stay_out_of_what_a_program_prints(local_cluster):
    assert scripts.run_forked(scripts.joining(local_cluster) + NOTICE_IN_MID_LINE) == "one line\n"


@pytest.mark.long
def test_so_they_do_with_a_ray_of_its_own(tmp_path):
    assert scripts.run(scripts.write(tmp_path, scripts.OWN_RAY, NOTICE_IN_MID_LINE)) == "one line\n"


@pytest.mark.long
def test_the_benchmarks_run_both_engines():
    printed = scripts.run("-m", "benchmarks", "small", "--rounds=1", "--seconds=0.05", cwd=ROOT)
    assert len(re.findall(r"\| +[\d.]+ [µm]s \| +[\d.]+ [µm]s \| +[\d.]+x \|", printed)) == 3
