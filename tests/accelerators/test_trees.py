"""Collectives of nested containers, numbers, None and sparse tensors, on real actors."""

import copy
import dataclasses
import enum
import math
import random
from collections import OrderedDict, defaultdict
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import tensorwire.dag as tw
from tensorwire.channels import GlooCommunicator, register_accelerator_context
from tensorwire.dag import InputNode, MultiOutputNode
from tests.accelerators.test_collectives import KINDS, compiled, expected, results
from tests.accelerators.test_edges import calls_on
from tests.dag.helpers import repeat
from tests.support import rays_communicator
from tests.support.actors import MAX_WAIT
from tests.support.leaks import eventually
from tests.support.rays_communicator import Rendezvous

#: So many float32 elements travel alone, and not in a bucket.
LARGE = 300_000
PACK = "tensorwire.dag.runtime.worker.collectives.packing.pack"


class Pair(NamedTuple):
    first: Any
    second: Any


@dataclasses.dataclass(frozen=True)
class Output:
    loss: Any
    gradients: Any


class Part(enum.Enum):
    HEAD = 1


class Stubborn(dict):
    def __init__(self):
        super().__init__(w=np.ones(1))


def assert_same(got, wanted):
    """In the class of every container and leaf too, and in the order of keys."""
    assert type(got) is type(wanted)
    if isinstance(wanted, dict):
        assert list(got) == list(wanted)
        assert_same(list(got.values()), list(wanted.values()))
    elif isinstance(wanted, Output):
        assert_same(vars(got), vars(wanted))
    elif isinstance(wanted, (list, tuple)):
        for pair in zip(got, wanted, strict=True):
            assert_same(*pair)
    elif isinstance(wanted, torch.Tensor):
        assert not got.requires_grad
        assert_close(got, wanted, rtol=0, atol=0)
    else:
        np.testing.assert_array_equal(got, wanted, strict=True)


FORMS = {
    "transposed": lambda x: x.float().T,
    "strided": lambda x: x.double()[:, ::2],
    "expanded": lambda x: x[0].expand(3, 6),
    "parameter": lambda x: torch.nn.Parameter(x.float()),
    "tracked": lambda x: x.float().requires_grad_() * 1,
    "conjugate": lambda x: (x * 1j).conj(),
    "large": lambda x: x.float().repeat(LARGE // 36, 1),
    "empty": lambda x: x[:0],
    "bfloat16": torch.Tensor.bfloat16,
    "bool": torch.Tensor.bool,
}


def nest(tensors, arrays, is_reversed):
    order = -1 if is_reversed else 1
    named = OrderedDict(list(zip(FORMS, tensors, strict=True))[::order])
    tied = Output(tensors[0], (tensors[0],))
    items = {"named": named, (1, Part.HEAD): Pair(arrays, None), 7: tied, "nothing": [{}]}
    return dict(list(items.items())[::order])


def rich_tree(base, is_reversed):
    arrays = [base.numpy(), base.numpy().astype(">i8").T]
    return nest([form(base) for form in FORMS.values()], arrays, is_reversed)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("way", ["ours", "unordered", repeat("rays")])
def test_each_entry_gets_what_it_would_get_alone(workers, kind, way):
    if way == "rays":
        register_accelerator_context("cpu", Rendezvous)
    rooted = {"root": 2} if kind in ("broadcast", "reduce") else {}
    bases = [torch.arange(36).reshape(6, 6) % (5 + rank) for rank in range(3)]
    with compiled(workers[:3], kind, ordered=way != "unordered", **rooted) as graph:
        got = results(graph, *(partial(rich_tree, x, rank == 1) for rank, x in enumerate(bases)))
    forms = *FORMS.values(), torch.clone, torch.t
    alone = [expected(kind, [form(x).detach() for x in bases], **rooted) for form in forms]
    for rank, (*tensors, array, swapped) in enumerate(zip(*alone, strict=True)):
        arrays = None if array is None else [array.numpy(), swapped.numpy()]
        assert_same(got[rank], arrays and nest(tensors, arrays, rank == 1))


def test_members_keep_their_own_libraries_and_containers(workers):
    counts = defaultdict(list, {np.str_("w"): (torch.ones(2),), np.int64(3): None})
    with compiled(workers[:2], "allreduce") as graph:
        one, other = results(graph, {3: np.ones(1), "w": [np.ones(2, np.float32)]}, counts)
    assert_same(one, {3: np.ones(1), "w": [np.full(2, 2, np.float32)]})
    assert_same(other, defaultdict(list, {"w": (torch.full((2,), 2.0),), 3: np.ones(1)}))
    assert other.default_factory is list


def test_small_arrays_share_a_call_and_a_large_one_has_its_own(ray, workers):
    register_accelerator_context("cpu", Rendezvous)
    tree = [*[torch.ones(2, 5)] * 30, 1.5, None, torch.ones(2, LARGE), torch.ones(3).long()]
    tree += [torch.ones(200_000)] * 6
    with compiled(workers[:2], "allreduce") as graph:
        calls_on(ray, workers[0])
        assert_close(results(graph, tree, tree)[0], [x if x is None else 2 * x for x in tree])
    shapes = [shape for _, shape, _ in calls_on(ray, workers[0], "allreduce")]
    assert shapes == [(1_000_300,), (2, LARGE), (3,), (200_000,)]


def inspect_results(brought, got):
    for number, tensor in enumerate(got):
        tensor += number
    held = [x.untyped_storage().nbytes() if torch.is_tensor(x) else x.base for x in got]
    return held, [x.tolist() for x in brought], [x.tolist() for x in got]


@pytest.mark.parametrize("size", [1, 2])
def test_results_are_writable_and_each_has_memory_of_its_own(workers, size):
    tensor, array = torch.ones(2), np.ones(1)
    with InputNode() as inp:
        own = [worker.echo.bind(inp) for worker in workers[:size]]
        output = workers[0].apply.bind(inspect_results, own[0], tw.allreduce.bind(own, "max")[0])
    with output.compile() as graph:
        for _ in range(2):
            held, brought, got = graph.execute([tensor, tensor, array, array]).get(MAX_WAIT)
            assert held == [8, 8, None, None]
            assert (brought, got) == ([[1, 1], [1, 1], [1], [1]], [[1, 1], [2, 2], [3], [4]])


@pytest.mark.parametrize(
    ("op", "answer"),
    [("sum", [-9, 6]), ("avg", [-3, 2]), ("product", [18, 8]), ("max", [-3, 4]), ("min", [-6, 2])],
)
def test_none_changes_no_result_but_counts_in_an_average(workers, op, answer):
    def tree(pair):
        dtypes = torch.float32, torch.int8, torch.bfloat16, torch.float8_e4m3fn, torch.int64
        tensors = [torch.tensor(pair).to(dtype) for dtype in dtypes]
        large = torch.tensor(pair).float().repeat(LARGE)
        deep = Output(float(pair[0]), Pair(np.array(pair), None))
        return {"tensors": tensors, "large": large, "deep": deep, "unused": None}

    def comparable(tree):
        return tree | {"tensors": [(x.dtype, x.tolist()) for x in tree["tensors"]]}

    one, other = tree([-3, 4]), tree([-6, 2])
    holes = dict.fromkeys(one) | {"tensors": [None] * 5}
    with compiled(workers[:3], "allreduce", op=op) as graph:
        for inputs in ((holes, one, other), (one, None, other)):
            for got in results(graph, *inputs):
                assert_same(comparable(got), comparable(tree(answer)))
        lone = results(graph, torch.tensor([-3, 4]), torch.tensor([-6, 2]), None)
        assert_same(lone, [torch.tensor(answer)] * 3)
        assert results(graph, None, None, None) == [None] * 3


@pytest.mark.parametrize("op", ["max", "min"])
def test_none_changes_no_extreme_of_any_dtype(workers, op):
    tree = [np.array([0, 2**64 - 1], np.uint64), np.array([False, True])]
    tree += [np.array([-math.inf, math.inf], np.float16)]
    tree += list(map(torch.from_numpy, tree))
    with compiled(workers[:2], "allreduce", op=op) as graph:
        got = results(graph, tree, None)[1]
    assert [(x.dtype, x.tolist()) for x in got] == [(x.dtype, x.tolist()) for x in tree]


NUMBERS = {
    "sum": [
        (2**70, 1, 2**70 + 1),
        (0, 1.5, 1.5),
        (True, True, 2),
        (1j, 2, 2 + 1j),
        (np.float32(1), np.float32(2), np.float32(3)),
        (np.int64(2**62), np.int64(1), np.int64(2**62 + 1)),
        (np.int8(100), np.int8(100), 200),
        (np.float32(1), 2, 3.0),
        (enum.IntFlag("Flag", "ONE").ONE, None, 1),
    ],
    "avg": [(1, 2, 1.5), (np.int32(1), np.int32(2), 1.5), (np.float16(1), None, np.float16(0.5))],
    "product": [(2**40, 2**40, 2**80)],
    "max": [(1.0, math.nan, math.nan), (False, True, True), (2**60 + 1, 2.0**60, 2**60 + 1)],
}


@pytest.mark.parametrize("op", NUMBERS)
def test_numbers_are_reduced_exactly(workers, op):
    ones, others, answers = map(list, zip(*NUMBERS[op], strict=True))
    with compiled(workers[:2], "allreduce", op=op) as graph:
        assert_same(results(graph, ones, others), [answers] * 2)
        assert_same(results(graph, ones[0], others[0]), [answers[0]] * 2)


def test_numbers_and_sparse_rows_are_gathered_in_the_order_of_the_ranks(workers):
    given = rays_communicator.instance(workers[2::-1])
    with compiled(workers[:3], "allgather", transport=given) as graph:
        got = results(graph, *({"n": n, "t": torch.tensor(n)} for n in range(3)))
    assert_same(got, [{"n": [2, 1, 0], "t": torch.tensor([2, 1, 0])}] * 3)
    given = rays_communicator.instance(workers[2::-1])
    with compiled(workers[:3], "allreduce", transport=given) as graph:
        got = results(graph, *(rows(*range(n)) for n in range(3)))
    assert_same(got, [rows(0, 0, 1).coalesce()] * 3)


def test_a_broadcast_gives_the_roots_tree_to_members_that_have_none(workers):
    tree = OrderedDict(w=torch.ones(LARGE), out=Output(3, [np.arange(2), None]), s=rows(1, 3))
    tree["s"] = tree["s"].coalesce()
    stale = OrderedDict(w=None, out=Output(4, [np.zeros(2, int), None]), s=rows(0, 1, 2))
    with compiled(workers[:3], "broadcast", root=1) as graph:
        assert_same(results(graph, None, tree, stale), [tree] * 3)
        assert results(graph, None, 5, 6) == [5] * 3


def rows(*indexes, dtype=torch.float32, height=4):
    """As an embedding's gradient: ones in those rows, and not coalesced."""
    indices, values = torch.tensor([indexes], dtype=torch.int64), torch.ones(len(indexes), 2)
    return torch.sparse_coo_tensor(indices, values.to(dtype), (height, 2), check_invariants=True)


@pytest.mark.filterwarnings("ignore:Sparse CSR")
@pytest.mark.parametrize(("kind", "op"), [("allreduce", "sum"), ("reduce", "avg")])
def test_sparse_tensors_stay_sparse_unless_a_member_has_a_dense_one(workers, kind, op):
    dense, huge = torch.arange(8.0).reshape(4, 2), partial(rows, height=1 << 40)
    entries = {
        "sparse": (rows(1, 1, 3), rows(3)),
        "bfloat16": (rows(dtype=torch.bfloat16), rows(2, dtype=torch.bfloat16)),
        "empty": (rows(), rows()),
        "absent": (None, rows(0, 2)),
        "csr": (dense.to_sparse_csr(), (-dense).triu().to_sparse_csr()),
        "mixed": (rows(1, 1), dense),
        "unalike": (dense.to_sparse(), rows(0)),
    }
    inputs = [{name: pair[rank] for name, pair in entries.items()} for rank in range(2)]
    share = 0.5 if op == "avg" else 1
    with compiled(workers[:2], kind, op=op) as graph:
        got, second = results(graph, *inputs)
        assert_same(second, got if kind == "allreduce" else None)
        for name, pair in entries.items():
            assert_close(
                got[name].to_dense(), sum(x.to_dense() for x in pair if x is not None) * share
            )
            assert got[name].layout is (
                torch.strided if name in ("mixed", "unalike") else pair[1].layout
            )
        assert got["sparse"].is_coalesced()
        total = results(graph, huge(5, 1 << 39), huge(5))[0]
        assert_same(total, (huge(5, 5, 1 << 39) * share).coalesce())
        assert_same(results(graph, dense, rows(1))[0], (dense + rows(1)) * share)
        many = (rows(*[0] * 101, dtype=torch.int8), rows(*[0] * 100, dtype=torch.int8))
        assert results(graph, *many)[0].values().tolist() == [[100 if op == "avg" else -55] * 2]


def freed():
    tensor = torch.ones(4)[2:]
    tensor.untyped_storage().resize_(0)
    return {"a": [tensor]}


def circular():
    items = []
    items.append(items)
    return items


ONES = torch.ones(2)
MISMATCHES = [
    ({"a": [torch.ones(3)]}, r"at \['a'\]\[0\] .*#1 has .*\[2\], .*#2 has .*\[3\] and .*#3 has"),
    ({"a": [ONES.double()]}, r"at \['a'\]\[0\] .* Worker#2 has float64\[2\]"),
    ({"a": [1.0]}, r"at \['a'\]\[0\] .* Worker#2 has a number"),
    ({"a": [rows(1)]}, r"at \['a'\]\[0\] .* Worker#2 has sparse float32\[4, 2\]"),
    ({"a": [ONES, ONES]}, r"at \['a'\]\[1\] Worker#1 has no such entry, Worker#2 has float32"),
    ({"b": [ONES]}, r"at \['a'\] Worker#1 has a list or tuple, Worker#2 has no such entry"),
    ({"a": Pair(ONES, ONES)}, r"at \['a'\] .* Worker#2 has a named tuple"),
    ({"a": ONES}, r"at \['a'\] .* Worker#2 has float32\[2\]"),
    (ONES, r"but Worker#1 has a dict, Worker#2 has float32\[2\]"),
    (freed, r"at \['a'\]\[0\]: .* storage freed"),
    (circular, "contains itself"),
]
REFUSALS = [
    ({"a": ["text"]}, r"at \['a'\]\[0\]: .* not a str"),
    ({"a": Output(np.ma.ones(2), 1)}, r"at \['a'\]\.loss: .* masked"),
    ({"a": [np.ones(2, object)]}, r"at \['a'\]\[0\]: .* dtype object"),
    (lambda: {"a": [torch.ones(2, device="meta")]}, r"at \['a'\]\[0\]: .* meta"),
    ({frozenset(): ONES}, "cannot match a frozenset"),
]


@pytest.mark.parametrize("ordered", [True, False])
def test_a_mismatch_names_the_entry_and_fails_that_execution_on_all(ray, workers, ordered):
    good = {"a": [ONES]}
    faults = [(*one, ValueError) for one in MISMATCHES] + [(*one, TypeError) for one in REFUSALS]
    faults += [(KeyError("only me"), "only me", KeyError)]
    with InputNode() as inp:
        sums = tw.allreduce.bind([w.obey.bind(inp[i]) for i, w in enumerate(workers[:3])])
        output = MultiOutputNode([w.record.bind(x) for w, x in zip(workers, sums, strict=False)])
    with output.compile(get_timeout=MAX_WAIT, ordered=ordered) as graph:
        for bad, text, error in faults:
            failed, fine = graph.execute(good, bad, good), graph.execute(good, good, good)
            with pytest.raises(error, match=text):
                failed[2].get()
            assert_same([ref.get() for ref in fine], [{"a": [3 * ONES]}] * 3)
    assert [len(ray.get(w.history.remote())) for w in workers[:3]] == [len(faults)] * 3


@pytest.mark.parametrize(
    ("kind", "options", "one", "other", "text"),
    [
        ("allgather", {}, ONES, None, r"Worker#1 has float32\[2\] and Worker#2 has None"),
        ("alltoall", {}, [ONES], None, "Worker#1 has a list or tuple and Worker#2 has None"),
        ("broadcast", {}, None, ONES, "Worker#1 has None and Worker#2 has float32"),
        ("reducescatter", {}, torch.ones(3), torch.ones(3), r"2 members.*shape \(3,\)"),
        ("reducescatter", {}, 1, 1, "a number has none"),
        ("allgather", {}, rows(), rows(), "takes no sparse tensor"),
        ("allreduce", {"op": "max"}, rows(), rows(), "takes no sparse tensor"),
        ("allreduce", {"op": "min"}, 1j, 1, "MIN has no meaning"),
        ("allreduce", {"op": "avg"}, ONES.bool(), None, "AVG has no meaning"),
        ("reduce", {}, 10**400, 1.0, "overflows"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_entry_that_has_no_meaning_is_named(workers, kind, options, one, other, text):
    with compiled(workers[:2], kind, **options) as graph:
        with pytest.raises((ValueError, TypeError), match=rf"at \['x'\].*{text}"):
            results(graph, {"fine": ONES, "x": one}, {"fine": ONES, "x": other})
        assert results(graph, [ONES], [ONES])[0][0].numel()


def test_a_member_that_cannot_fill_a_bucket_or_make_its_result_leaves_the_graph_usable(
    workers, patch_in
):
    def pack_no_integers(flat, *arguments):
        from tensorwire.dag.runtime.worker.collectives.packing import _copy_memory

        if flat.dtype == np.int64:
            raise MemoryError("no room for integers")
        _copy_memory(flat, *arguments, is_packing=True)

    patch_in(workers[1], PACK, pack_no_integers)
    tree = [np.ones(1), np.ones(1, int), np.ones(1, np.float32)]
    with compiled(workers[:2], "allreduce") as graph:
        with pytest.raises(MemoryError, match="no room"):
            results(graph, tree, tree)
        with pytest.raises(TypeError, match=r"Stubborn.__init__"):
            results(graph, {"w": np.ones(1)}, Stubborn)
        assert_same(results(graph, tree[::2], tree[::2]), [[2 * x for x in tree[::2]]] * 2)


CHANGING = {"array": np.ones(2), "small": ONES, "large": torch.ones(LARGE)}
CHANGING |= {"sparse": rows(1).coalesce()}


def overwrite(tree):
    for part in (tree["array"], tree["small"], tree["large"], tree["sparse"].values()):
        part[...] = 100
    tree["more"] = 1


@pytest.mark.parametrize("entry", [None, "array"], ids=["tree", "lone array"])
def test_a_tree_that_makes_way_for_a_call_keeps_its_values(ray, workers, gate, entry):
    def pick(log, _):
        return log[0][entry] if entry else log[0]

    a, b, *_ = workers
    ray.get(a.__ray_call__.remote(lambda own: own.log.append(copy.deepcopy(CHANGING))))
    with InputNode() as x:
        own = a.apply.bind(pick, a.history.bind(), x)
        late = b.apply.bind(lambda gate: gate.pass_through(), x)
        output = MultiOutputNode(tw.allreduce.bind([own, late]))
    with output.compile() as graph:
        refs = graph.execute(gate)
        eventually(lambda: "is in" in graph.status().actors[0].activity)
        ray.get(a.__ray_call__.remote(lambda own: overwrite(own.log[0])), timeout=MAX_WAIT)
        gate.open()
        assert_same(ray.get(refs), [pick([CHANGING], None)] * 2)


@pytest.mark.parametrize("is_bucket", [False, True])
def test_a_tree_that_waits_in_an_unordered_graph_is_a_snapshot(workers, is_bucket):
    a, b, *_ = workers
    with InputNode() as inp:
        own = a.echo.bind(inp)
        late = b.apply.bind(lambda _: None, a.apply.bind(overwrite, own))
        total = tw.allreduce.bind([[own, late]] * (1 + is_bucket))[1]
    with MultiOutputNode([total]).compile(ordered=False, get_timeout=MAX_WAIT) as graph:
        assert_same(results(graph, CHANGING), [[CHANGING] * 2 if is_bucket else CHANGING])


def random_trees(chance, members, depth=0):
    """One for each member, and their sum."""
    if depth == 3 or (depth and chance.random() < 0.4):
        shape = [chance.randrange(4) for _ in range(chance.randrange(3))]
        dtype = chance.choice(["float32", "float64", "int16"])
        make = chance.choice([int, lambda n: np.full(shape, n, dtype)])
        numbers = [chance.choice([None, *range(5)]) for _ in range(members)]
        brought = [n for n in numbers if n is not None]
        total = make(sum(brought)) if brought else None
        return [None if n is None else make(n) for n in numbers], total
    children = {key: random_trees(chance, members, depth + 1) for key in range(chance.randrange(5))}
    trees = [
        {key: children[key][0][member] for key in chance.sample(list(children), len(children))}
        for member in range(members)
    ]
    return trees, {key: total for key, (_, total) in children.items()}


@pytest.mark.parametrize("transport", ["shm", "gloo"])
def test_random_trees_whose_layouts_change_in_every_execution(workers, transport):
    given = GlooCommunicator(3, workers[:3]) if transport == "gloo" else transport
    chance = random.Random(0)
    cases = [random_trees(chance, 3) for _ in range(40)]
    large = [[torch.ones(LARGE), rows(n)] for n in range(3)]
    cases.append((large, [torch.full((LARGE,), 3.0), rows(0, 1, 2).coalesce()]))
    with compiled(workers[:3], "allreduce", transport=given) as graph:
        for refs, (_, total) in [(graph.execute(*case[0]), case) for case in cases]:
            for ref in refs:
                assert_close(ref.get(), total, rtol=0, atol=0)
