from tests.dag.conftest import (  # noqa: F401
    _worker_pool,
    frequent_ticks,
    gate,
    long_stop_timeout,
    new_gate,
    patch_in,
    plain,
    ray,
    spawn,
    workers,
)
from tests.dataflow.batchers import (  # noqa: F401
    async_batchers,
    batchers,
    batches,
    main_thread_batchers,
    together,
)
from tests.dataflow.replicas import members  # noqa: F401
from tests.dataflow.stages import async_stages, journal, new_feed, source, stages  # noqa: F401
