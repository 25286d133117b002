"""The store through which groups form, on Ray and on files."""

import os
import pickle
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from tensorwire.channels.platform.store import FileStore, current_job, open_store
from tests.support import scripts


@pytest.fixture(params=["files", "ray"])
def opener(request, local_cluster):
    return FileStore if request.param == "files" else open_store


@pytest.fixture
def store(opener):
    store = opener(uuid.uuid4().hex)
    yield store
    for key in store.keys(""):
        store.delete(key)


@pytest.mark.parametrize("key", ["a", "", "../up", "a/b:c@d", "é\n", "k" * 5000])
def test_a_value_can_be_set_read_and_deleted(store, key):
    assert store.get(key) is None
    assert store.set(key, b"\0one") is True
    assert store.set(key, b"two", overwrite=False) is False
    assert (store.get(key), store.keys()) == (b"\0one", [key])
    assert store.set(key, b"") is True
    assert pickle.loads(pickle.dumps(store)).get(key) == b""
    store.delete(key)
    store.delete(key)
    assert (store.get(key), store.keys()) == (None, [])


def test_keys_are_listed_by_prefix_within_their_namespace(opener):
    namespace = uuid.uuid4().hex
    outer, inner = opener(namespace), opener(namespace + "/a")
    for key in ("a/2", "b", "a/1"):
        outer.set(key, b"x")
    assert (opener(namespace).keys("a/"), inner.keys()) == (["a/1", "a/2"], [])
    for key in outer.keys(""):
        outer.delete(key)


def test_one_of_many_claims_wins(store):
    with ThreadPoolExecutor(8) as pool:
        won = list(pool.map(lambda n: store.set("key", bytes([n]), overwrite=False), range(32)))
    assert won.count(True) == 1
    assert store.get("key") == bytes([won.index(True)])


def test_the_folder_comes_and_goes_without_losing_a_key():
    store = FileStore(uuid.uuid4().hex)

    def churn(key):
        for _ in range(300):
            store.set(key, b"x")
            assert store.get(key) == b"x"
            store.delete(key)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(churn, "ab"))
    assert not os.path.exists(store.path)


def test_a_folder_that_others_can_enter_is_refused():
    store = FileStore(uuid.uuid4().hex)
    store.set("key", b"x")
    os.chmod(store.path, 0o755)
    with pytest.raises(PermissionError, match="not private"):
        store.get("key")
    os.chmod(store.path, 0o700)
    store.delete("key")


def test_ray_workers_share_the_drivers_store(local_cluster):
    ray, namespace = local_cluster, uuid.uuid4().hex
    store = open_store(namespace)
    assert type(store).__name__ == "RayStore"
    ray.get(ray.remote(lambda: open_store(namespace).set("from", b"task")).remote())
    assert store.get("from") == b"task"
    store.delete("from")


def test_jobs_have_their_own_keys_unless_one_is_named(local_cluster):
    namespace = uuid.uuid4().hex
    store = open_store(namespace)
    store.set("key", b"ours")
    program = f"""
from tensorwire.channels.platform.store import open_store
own, other = open_store({namespace!r}), open_store({namespace!r}, {current_job()!r})
assert (own.get("key"), other.get("key")) == (None, b"ours")
ray.shutdown()
other.delete("key")
assert (other.get("key"), other.keys()) == (None, [])
try:
    other.set("key", b"")
except RuntimeError as error:
    print(error)
assert type(open_store("any")).__name__ == "FileStore" and not ray.is_initialized()
"""
    printed = scripts.run_forked(scripts.joining(local_cluster) + program)
    assert "Ray is not running" in printed
    assert store.get("key") == b"ours"
    store.delete("key")
