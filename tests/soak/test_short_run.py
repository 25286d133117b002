"""The soak run's short form. `make soak` is the long one."""

import itertools

import pytest

from . import growth, plants


@pytest.mark.long
def test_nothing_is_wrong_or_lost_and_nothing_grows(local_cluster):
    from .faults import FAULTS
    from .run import run

    counts, windows = run(1, 40, gap=0.3)
    # Windows this short have too few requests for a percentile.
    grown = [key for key in growth.grown(windows) if key[1] != growth.LATENCY]
    assert not grown, growth.table(windows)
    assert sum(counts[fault.__name__] for fault in FAULTS) >= growth.WINDOWS
    for name in ("answered", "cancelled", "dropped", "failed in a step"):
        assert counts[f"requests {name}"]
    assert counts["tokens from batches"] and counts["weight updates"]


@pytest.mark.long
def test_planted_leaks_are_noticed_in_the_driver_and_in_an_actor(local_cluster):
    from .run import run

    numbers = itertools.count(1)

    def plant(world):
        world.callback(plants.release)  # before the run's last check for leaks
        front = world.lasting.actors["front"]
        for _ in range(2):
            plants.leak_everything()
            local_cluster.get(front.__ray_call__.remote(plants.leak_everything))
        if next(numbers) == growth.WINDOWS + growth.LATE.start:
            back = world.lasting.actors["back"]
            local_cluster.get(back.__ray_call__.remote(setattr, "delay", 2))

    _, windows = run(2, 20, gap=0.3, each_window=plant)
    expected = {*itertools.product(["driver", "lasting front"], growth.SLACK)}
    expected.add(("lasting", growth.LATENCY))
    assert expected <= set(growth.grown(windows)), growth.table(windows)


@pytest.mark.long
def test_stale_weights_are_noticed(local_cluster):
    from .run import run

    def spoil(model):
        model.channel = type("Stale", (), {"load": lambda *args, **options: None})()

    def plant(world):
        local_cluster.get(world.lasting.actors["veteran"].__ray_call__.remote(spoil))

    with pytest.raises(AssertionError, match="on lasting") as caught:
        run(3, 60, gap=0.3, each_window=plant)
    assert "after version" in str(caught.value.__cause__)
