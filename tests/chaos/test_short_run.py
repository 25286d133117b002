"""The chaos run's short form: each fault once. `make chaos` is the long one."""

import pytest

from tests.support import nodes, random_graphs


@pytest.mark.long
def test_each_fault_once(local_cluster):
    from .faults import FAULTS
    from .run import run

    counts = run(0, range(len(FAULTS)), faults=list(FAULTS))
    assert len(counts) == len(FAULTS) + 2 and counts["results checked"] > 100
    # Across nodes the count depends on placement: with only remote readers, a buffer is ordinary.
    if nodes.COUNT == 1:
        assert counts["shared buffers made"] > 100


@pytest.mark.long
def test_faults_at_random(local_cluster):
    from .run import run

    assert run(1, range(35))["results checked"] > 200


@pytest.mark.long
def test_the_run_notices_a_step_that_is_repeated(local_cluster):
    from .run import run

    def repeat_an_execution(trial):
        args, kwargs = random_graphs.arguments(trial.recipe, 1)
        trial.graph.execute(*args, **kwargs)

    with pytest.raises(AssertionError):
        run(0, range(1), faults=[repeat_an_execution])
