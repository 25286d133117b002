"""Channels between Ray actors, and the values that only Ray's pickler can send."""

import _thread
import gc
import operator
import os
import signal
import subprocess
import sys
import threading
from functools import partial

import numpy as np
import pytest

from tensorwire.channels import (
    Channel,
    ChannelBrokenError,
    ChannelTimeoutError,
    SharedMemoryType,
    wait_any,
)
from tensorwire.channels.codec import Encoder, Fetchable, decode, release_dropped
from tensorwire.channels.platform import current_host
from tests.support import leaks, scripts
from tests.support.values import LONG, MB, Box, arrivals, through


class Worker:
    def __init__(self):
        self.count = 0

    def run(self, function, *args):
        return function(*args)

    def add(self):
        self.count += 1
        return self.count


class AsyncWorker:
    async def relay(self, source, target):
        with target:
            async for value in source:
                await target.write_async(value)


@pytest.fixture(scope="module")
def ray(local_cluster):
    return local_cluster


@pytest.fixture(scope="module")
def workers(ray):
    actors = [ray.remote(Worker).remote() for _ in range(2)]
    ray.get([actor.run.remote(through, Box(0)) for actor in actors])
    yield actors
    for actor in actors:
        ray.kill(actor)


@pytest.fixture
def call(ray, workers):
    return lambda *args, on=0: ray.get(workers[on].run.remote(*args), timeout=LONG)


@pytest.fixture
def short_expiry(monkeypatch):
    monkeypatch.setattr("tensorwire.channels.platform.ray_ref_registry._EXPIRY_SECONDS", 0.2)


def is_counted(ray, object_id):
    """Whether anybody, in any process, still holds an object that this one made."""
    gc.collect()
    counts = ray._private.worker.global_worker.core_worker.get_all_reference_counts()
    return object_id in map(os.fsdecode, counts)


def test_an_actor_keeps_its_place_from_call_to_call(kind, call):
    with kind() as channel:
        for number in range(3):
            call(Channel.write, channel, np.full(MB, number), on=0)
            assert call(lambda c: c.read(LONG).max(), channel, on=1) == number


def test_an_actor_may_create_and_an_async_actor_may_relay(kind, ray, call):
    relay = ray.remote(AsyncWorker).remote()
    with call(kind) as source, kind(2) as target:
        relaying = relay.relay.remote(source, target)
        for number in range(10):
            source.write(number)
        source.close()
        assert list(target) == call(list, target, on=1) == list(range(10))
        ray.get(relaying)
    ray.kill(relay)


def test_a_killed_actor_breaks_the_channel_with_rays_error_types(kind, ray):
    doomed = ray.remote(Worker).remote()
    with kind() as channel:
        ray.get(doomed.run.remote(Channel.write, channel, "last words"))
        if kind is not Channel:
            assert wait_any([channel], LONG)  # only what has crossed survives its writer
        ray.kill(doomed)
        assert channel.read(LONG) == "last words"
        with pytest.raises(ChannelBrokenError) as raised:
            channel.read(LONG)
    assert isinstance(raised.value, ray.exceptions.RayChannelError)


def test_a_time_out_in_an_actor_reaches_the_driver_as_one(kind, ray, call):
    with kind() as channel, pytest.raises(ray.exceptions.RayChannelTimeoutError):
        call(Channel.read, channel, 0)


def test_lambdas_closures_and_local_classes(kind, call):
    class Local:
        def triple(self, value):
            return 3 * value

    def use(channel):
        function, closure, instance, again = channel.read(LONG)
        again += 1
        return function(1), closure(), instance.triple(2), instance

    array = np.ones(MB)
    with kind() as channel:
        channel.write((lambda x: x + 1, lambda: array.sum(), Local(), array))
        *results, instance = call(use, channel)
    assert results == [2, 2 * MB, 6]
    assert type(instance) is Local


def test_a_function_sees_its_globals_as_they_were_at_each_write(ray):
    namespace = {"__name__": "__main__"}
    exec("def current(): return setting", namespace)
    with Channel() as channel:
        for namespace["setting"] in (1, 2):
            channel.write(namespace["current"])
        assert [function() for function in (channel.read(), channel.read())] == [1, 2]


@pytest.mark.parametrize("base", ["object", "array", "tensor"])
def test_register_serializer_applies_from_when_it_is_called(ray, base):
    if base == "tensor":
        torch = pytest.importorskip("torch")
        sent = torch.ones(2).as_subclass(type("Custom", (torch.Tensor,), {}))
    elif base == "array":
        sent = np.ones(2).view(type("Custom", (np.ndarray,), {}))
    else:
        sent = type("Custom", (), {})()
    assert type(through(sent)) is type(sent)
    sent.lock = threading.Lock()
    ray.util.register_serializer(type(sent), serializer=lambda _: "sent", deserializer=str.upper)
    try:
        assert arrivals(sent) == ["SENT"] * 4
    finally:
        ray.util.deregister_serializer(type(sent))


def test_references_arrive_as_themselves_and_unresolved(ray, workers):
    with Channel() as gate:
        pending = workers[0].run.remote(Channel.read, gate, LONG)
        assert arrivals(pending) == [pending] * 4
        assert arrivals(workers[1]) == [workers[1]] * 4
        first, second, array = through([pending, pending, np.ones(MB)])
        assert first is second
        assert array.sum() == MB
        gate.write("resolved")
        assert ray.get(first) == "resolved"


@pytest.mark.parametrize("inside", ["a list", "a closure"])
def test_a_reference_outlives_its_senders_copy_and_is_freed_after_use(kind, ray, call, inside):
    def pack(ref):
        return [ref].pop if inside == "a list" else lambda: ref

    with kind(2) as channel:
        ref = ray.put(np.ones(MB))
        object_id = ref.hex()
        channel.write(pack(ref))
        del ref
        for reader in (0, 1):
            assert is_counted(ray, object_id)
            assert call(lambda c: ray.get(c.read(LONG)()).sum(), channel, on=reader) == MB
        leaks.eventually(lambda: not is_counted(ray, object_id))


def test_an_actor_outlives_its_senders_handle_and_ends_after_use(kind, ray, call):
    def use(channel):
        handle = channel.read(LONG).content
        return ray.get([handle.add.remote(), handle.add.remote()])

    handle = ray.remote(Worker).remote()
    pid = ray.get(handle.run.remote(os.getpid))
    with kind() as channel:
        channel.write(Box(handle))
        del handle
        gc.collect()
        assert call(use, channel) == [1, 2]
        call(gc.collect)
        leaks.eventually(lambda: (gc.collect(), pid not in leaks.family())[1])


def test_a_reference_that_was_not_sent_is_freed(kind, ray):
    with kind(typ=SharedMemoryType(num_shm_buffers=1)) as channel:
        channel.write(0)
        ref = ray.put(1)
        object_id = ref.hex()
        with pytest.raises(ChannelTimeoutError):
            channel.write(ref, 0)
        del ref
        leaks.eventually(lambda: not is_counted(ray, object_id))


@pytest.mark.usefixtures("short_expiry")
def test_references_are_kept_while_they_can_be_read_and_no_longer(kind, ray):
    refs = [ray.put("read"), ray.put("never read")]
    ids = [ref.hex() for ref in refs]
    with kind() as channel:
        channel.write(refs.pop(0))
        channel.write(refs.pop(0))
    with kind() as other:  # its expiry shows that the time for one has passed
        refs.append(ray.put("marker"))
        ids.append(refs[0].hex())
        other.write(refs.pop())
    del other
    leaks.eventually(lambda: not is_counted(ray, ids[2]))
    assert ray.get(channel.read()) == "read"
    del channel
    leaks.eventually(lambda: not any(is_counted(ray, object_id) for object_id in ids))


@pytest.mark.usefixtures("short_expiry")
def test_a_fetch_after_expiry_fails_rather_than_hangs(ray):
    ref_registry, ref = current_host().ref_registry, ray.put(1)
    object_id, ref_key = ref.hex(), ref_registry.register([ref], 1, "a scope")
    del ref
    ref_registry.expire("a scope")
    leaks.eventually(lambda: not is_counted(ray, object_id))
    with pytest.raises(RuntimeError, match="released"):
        ref_registry.fetch(ref_key)


@pytest.mark.usefixtures("short_expiry")
@pytest.mark.parametrize("fate", ["read", "left unread", "never joined"])
def test_a_killed_writers_reference_can_be_read_and_is_freed_in_any_case(
    kind, ray, fate, monkeypatch
):
    # If `close` comes before the news of the death, the value is kept for late readers.
    monkeypatch.setattr("tensorwire.channels.standalone.creator._LATE_READER_SECONDS", 0)
    doomed, ref, channel = ray.remote(Worker).remote(), ray.put("kept"), kind()
    object_id, pid = ref.hex(), ray.get(doomed.run.remote(os.getpid))
    ray.get(doomed.run.remote(Channel.write, channel, [ref]))
    if fate != "never joined":
        assert wait_any([channel], LONG)
    ray.kill(doomed)
    leaks.eventually(lambda: pid not in leaks.family())
    if fate == "read":
        assert ray.get(channel.read(LONG)) == ["kept"]
    channel.close()
    del ref, channel
    leaks.eventually(lambda: not is_counted(ray, object_id))


def test_a_fetch_that_was_interrupted_can_be_repeated(ray, monkeypatch):
    registry, ref = current_host().ref_registry, ray.put(1)
    message, fetch = Fetchable(Encoder(1, "a scope of its own").encode(ref)), registry.fetch
    interrupt = partial(signal.default_int_handler, signal.SIGINT, None)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(registry, "fetch", lambda key: [fetch(key), interrupt()])
        decode(message)
    assert decode(message) == decode(message) == ref


def test_a_ctrl_c_that_is_pending_as_a_message_is_dropped_is_raised(ray):
    ref = ray.put(1)
    object_id, held = ref.hex(), [Fetchable(Encoder(1, "a scope of its own").encode(ref))]
    del ref
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            list(map(operator.methodcaller("__call__"), [_thread.interrupt_main, held.clear]))
            release_dropped()
    finally:
        signal.signal(signal.SIGINT, before)
    release_dropped()
    leaks.eventually(lambda: not is_counted(ray, object_id))


def test_a_helper_that_was_killed_is_replaced_and_ends_with_its_job(ray):
    job = scripts.run_forked(scripts.joining(ray) + SECOND_JOB).split()[-1]

    def helpers():
        named = ray.util.list_named_actors(all_namespaces=True)
        return [actor for actor in named if actor["name"] == f"references-{job}"]

    leaks.eventually(lambda: not helpers())


SECOND_JOB = """
import os
from tensorwire.channels.platform import ray_ref_registry
from tests.support.values import through

ray_ref_registry._JOB_CHECK_SECONDS = 0.1
job = ray.get_runtime_context().get_job_id()
assert ray.get(through(ray.put(1))) == 1
helper = ray.get_actor(f"references-{job}", namespace="tensorwire")
ray.wait([helper.__ray_call__.remote(lambda _: os._exit(1))])
assert ray.get(through(ray.put(2))) == 2
ray.get_actor(f"references-{job}", namespace="tensorwire")
print(job)
"""


SCRIPT = """
from examples import local_ray
import ray
from tensorwire.channels import Channel

class Point:
    def where(self):
        return "in main"

def shout(text):
    return text.upper()

def use(channel):
    channel.read()
    point, function, ref = channel.read()
    return function(point.where()), ray.get(ref), point

with Channel() as channel:
    channel.write(range(3))  # joins before Ray starts
    local_ray.start(num_cpus=1)
    channel.write((Point(), shout, ray.put(7)))
    text, number, point = ray.get(ray.remote(use).remote(channel))
    print(text, number, type(point) is Point)
    channel.write(ray.put(8))
    ray.shutdown()
print(ray.is_initialized())
"""


@pytest.mark.long
def test_a_scripts_classes_reach_workers_even_on_a_channel_older_than_ray(tmp_path):
    pytest.importorskip("ray")
    script = tmp_path / "script.py"
    script.write_text(SCRIPT)
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=LONG)
    assert (done.returncode, done.stdout) == (0, "IN MAIN 7 True\nFalse\n"), done.stderr
