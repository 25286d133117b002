"""A collective of trees, for one call or for a batch of them, once the members have each other's
descriptions. Every bucket is then a collective of one array, with headers of its own, so a member
that cannot fill a bucket tells the others in time."""

import pickle
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple, TypeAlias

from .....channels import ReduceOp
from .....channels.codec import Failure
from .....channels.transport.device.resources import Accelerator
from ....compiler.plan import CollectiveOp
from . import packing, scalars, sparse, trees
from .buckets import Bucket, buckets_of, fill
from .descriptions import CACHED_LAYOUTS, DENSE, NUMBER, Description, Layout, Spec, parse
from .matching import ABSENT, Branch, Entry, Home, Matching

#: Runs a collective of this kind on the array that the function makes. Gives its result, or a
#: Failure on every member.
RunArray: TypeAlias = Callable[[str, Callable[[], Any]], Any]


class Plan(NamedTuple):
    """What one member does with trees of certain layouts. Plain integers are indexes of entries."""

    layouts: list[Layout]
    entries: list[Entry]
    buckets: list[Bucket]
    numbers: list[int]
    sparse: list[int]
    #: For each entry, the index among this member's leaves.
    sources: list[int]
    #: The dense entries for which this member has None, or a sparse tensor.
    stand_ins: list[int]
    #: What takes the place of each of this member's leaves.
    targets: list[Branch | int]
    #: The members whose containers are among those.
    models: set[int]


class Job:
    """One call. Its lists are by entry, and then have two items for each sparse entry."""

    def __init__(self, plan: Plan, tree: trees.Flat) -> None:
        self.plan, self.tree, self.buckets = plan, tree, plan.buckets
        leaves = [*tree.leaves, None]  # the last is at ABSENT
        #: An array, or a `partial` that makes it.
        self.sources = [leaves[leaf] for leaf in plan.sources]
        self.results: list[Any] = [None] * len(plan.entries)
        #: For each sparse entry, the rows of what is gathered that are not padding.
        self.spans: list[list[slice]] = []
        #: Every member has one, or none has.
        self.failure: Failure | None = None


class TreeCollective:
    def __init__(
        self,
        operation: CollectiveOp,
        accelerator: Accelerator,
        members: Sequence[int],
        party: int,
        names: dict[int, str],
        allocate: Callable[[Any, tuple[int, ...]], Any],
    ) -> None:
        self._operation, self._kind, self._op = operation, operation.method, operation.op
        self._accelerator, self._members, self._allocate = accelerator, members, allocate
        self._names = [names[member] for member in members]
        self._own, self._root = members.index(party), members.index(operation.root)
        self._has_result = self._kind != "reduce" or self._own == self._root
        self._has_input = self._kind != "broadcast" or self._own == self._root
        self._plan = lru_cache(CACHED_LAYOUTS)(self._make_plan)

    def start(self, own: Description, described: Sequence[Sequence[bytes]]) -> Job:
        """Given each member's layout and values. Raises ValueError or TypeError on all, or none."""
        layouts, pickled = zip(*described, strict=True)
        plan = self._plan(layouts)
        job = Job(plan, own.tree)
        for index in plan.stand_ins:
            job.sources[index] = partial(self._stand_in, plan.entries[index], job.sources[index])
        if plan.numbers or plan.sparse:
            values: list[dict[int, Any]] = [pickle.loads(one) if one else {} for one in pickled]
            for index in plan.numbers:
                job.results[index] = self._number(plan.entries[index], values)
            if plan.sparse:
                self._add_sparse_parts(job, values)
        return job

    def _make_plan(self, encoded: Sequence[bytes]) -> Plan:
        layouts = list(map({one: parse(one) for one in set(encoded)}.__getitem__, encoded))
        matching = Matching(self._operation, self._names, self._root, layouts)
        entries, own = matching.entries, [*layouts[self._own].specs, None]
        sources = [entry.leaves[self._own] for entry in entries]
        dense, numbers, sparse_ones, stand_ins = [], [], [], []
        for index, (_, _, spec, homes) in enumerate(entries):
            if spec is not None and spec.form == DENSE:
                dense.append((index, spec, homes))
                if (brought := own[sources[index]]) is None or brought.form != DENSE:
                    stand_ins.append(index)
            elif spec is not None and spec.form == NUMBER:
                numbers.append(index)
            elif spec is not None:
                sparse_ones.append(index)
        by_leaf = {leaf: index for index, leaf in enumerate(sources) if leaf != ABSENT}
        targets = [
            by_leaf[leaf] if leaf in by_leaf else matching.branches[self._own, leaf]
            for leaf in range(len(own) - 1)
        ]
        buckets = buckets_of(self._kind, dense)
        kinds = buckets, numbers, sparse_ones
        return Plan(layouts, entries, *kinds, sources, stand_ins, targets, _models(targets))

    def _home(self, homes: Sequence[Home]) -> Home:
        library, device = homes[self._own]
        return library, device or self._accelerator.device

    def _by_rank(self, values: Sequence[Any]) -> list[Any]:
        """Puts what is by member into the communicator's order."""
        ranks = self._accelerator.groups[self._operation.group].ranks
        order = sorted(range(len(values)), key=lambda member: ranks[self._members[member]])
        return [values[member] for member in order]

    def _stand_in(self, entry: Entry, leaf: Any) -> Any:
        if leaf is not None:
            return leaf.to_dense().contiguous()
        assert entry.spec is not None
        return packing.neutral(
            *self._home(entry.homes), entry.spec.dtype, entry.spec.shape, self._op
        )

    def _number(self, entry: Entry, values: list[dict[int, Any]]) -> Any:
        numbers = list(map(dict.get, values, entry.leaves))
        if self._op is None:
            return numbers[self._root] if self._kind == "broadcast" else self._by_rank(numbers)
        try:
            return scalars.reduce(numbers, self._op)
        except ValueError as error:
            raise trees.at(entry.path, error) from None

    def _add_sparse_parts(self, job: Job, values: list[dict[int, Any]]) -> None:
        is_broadcast, parts = self._kind == "broadcast", []
        for index in job.plan.sparse:
            _, leaves, spec, homes = job.plan.entries[index]
            assert spec is not None
            counts = [own.get(leaf, 0) for own, leaf in zip(values, leaves, strict=True)]
            counts = [counts[self._root]] if is_broadcast else self._by_rank(counts)
            rows, device = max(counts), self._home(homes)[1]
            job.spans.append([slice(n * rows, n * rows + count) for n, count in enumerate(counts)])
            tensor = job.sources[index] if self._has_input else None
            indices = Spec(DENSE, "int64", (rows, spec.sparse_dim), 8)
            for part in (indices, spec._replace(shape=(rows, *spec.shape[spec.sparse_dim :]))):
                parts.append((len(job.sources), part, homes))
                make = partial(
                    sparse.padded, tensor, part is indices, part.shape, part.dtype, device
                )
                job.sources.append(make)
                job.results.append(None)
        job.buckets = job.buckets + buckets_of("broadcast" if is_broadcast else "allgather", parts)

    def transfer(self, jobs: Sequence[Job], run: RunArray) -> None:
        """Buckets of different calls travel together, and fail together."""
        items = [(*bucket[:3], (job, bucket)) for job in jobs for bucket in job.buckets]
        for group in fill(items):
            if all(job.failure for job, _ in group):
                continue
            results = self._transfer(group, run)
            start = 0
            for job, bucket in group:
                if isinstance(results, Failure):
                    job.failure = results
                    continue
                for index, result in zip(bucket.indexes, results[start:], strict=False):
                    job.results[index] = result
                start += len(bucket.indexes)

    def _transfer(self, group: list[tuple[Job, Bucket]], run: RunArray) -> list[Any] | Failure:
        key, is_alone = group[0][1].key, group[0][1].is_alone
        sources = [job.sources[index] for job, bucket in group for index in bucket.indexes]
        widths = [width for _, bucket in group for width in bucket.widths]
        results: list[Any] = []

        def make() -> Any:
            if is_alone:
                return _made(sources)[0]
            home = *self._home(key.homes), key.dtype
            if self._has_result or key.kind != "reduce":
                shapes = [shape for _, bucket in group for shape in bucket.result_shapes]
                results.extend(packing.empties(*home, shapes))
            like = (results or packing.empties(*home, [()]))[0]
            flat = self._allocate(like, (key.rows_in * sum(widths),))
            if self._has_input:
                packing.pack(flat, key.rows_in, _made(sources), widths)
            return flat

        whole = run(key.kind, make)
        if is_alone or type(whole) is Failure:
            return whole if type(whole) is Failure else [whole]
        if results:
            packing.unpack(whole, key.rows_out, results, widths)
        return results

    def finish(self, job: Job) -> Any:
        """The member's result. This may raise on one member alone, as no other waits for it."""
        if not self._has_result:
            return None
        plan, results = job.plan, job.results
        divisor = len(self._members) if self._op is ReduceOp.AVG else 1
        for number, (index, spans) in enumerate(zip(plan.sparse, job.spans, strict=True)):
            spec, first = plan.entries[index].spec, len(plan.entries) + 2 * number
            assert spec is not None
            total = sparse.add_up(results[first], results[first + 1], spans, spec.shape, divisor)
            results[index] = sparse.in_form(total, spec.form)
        containers = {member: plan.layouts[member].containers() for member in plan.models}
        leaves = [
            results[target] if type(target) is int else _grow(target, results, containers)
            for target in plan.targets
        ]
        return trees.rebuild(job.tree, leaves)


def _made(sources: list[Any]) -> list[Any]:
    return [source() if type(source) is partial else source for source in sources]


def _models(targets: list[Branch | int]) -> set[int]:
    branches = [target for target in targets if isinstance(target, Branch)]
    return {member for one in branches for member in (one.member, *_models(one.children))}


def _grow(target: Branch | int, results: list[Any], containers: dict[int, Any]) -> Any:
    if isinstance(target, int):
        return results[target]
    kind, keys = containers[target.member][target.number]
    return trees.make(kind, keys, [_grow(one, results, containers) for one in target.children])
