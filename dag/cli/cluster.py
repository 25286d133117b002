"""Checks a running Ray cluster: the driver, each node, and the links between them."""

import io
import os
import socket
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from . import checklist, variables
from .findings import CLUSTER, HERE, LINKS, SKIPPED, Finding, counted, describe, failed, ok, skipped
from .probe import Probe
from .software import installed_version

if TYPE_CHECKING:
    from tensorwire.dag.compat.doctor import ClusterClient, Node

#: The name that this package has on the nodes, where tensorwire may be missing or different.
_REMOTE_PACKAGE = "tensorwire_doctor"
#: A node has this many time-outs for all of its checks.
_NODE_TIMEOUTS = 4
_CONNECT = (
    "Give the head's HOST:PORT, as `ray start` printed it, and run this on a node of that cluster, "
    "with its versions of Python and Ray. If it is only slow, raise --timeout."
)
_NODE = "See `ray status`, and the raylet's log on that node. If it is only slow, raise --timeout."
_LINK = (
    "Allow TCP between these nodes and this machine, on any port or on those in "
    "TENSORWIRE_PORT_RANGE, which needs free ones. If it is only slow, raise --timeout."
)


def examine(probe: Probe, address: str, max_links: int) -> None:
    checklist.examine(probe, only=checklist.DRIVER_CHECKS)
    if (client := _connect(probe, address)) is None:
        return
    nodes = client.nodes()
    probe.run(CLUSTER, "nodes", partial(_list_nodes, nodes), _NODE)
    _examine_nodes(probe, client, nodes)
    _examine_links(probe, client, nodes, max_links)
    probe.begin(CLUSTER, "leaving", _NODE, probe.timeout)
    client.close()


def _connect(probe: Probe, address: str) -> "ClusterClient | None":
    earlier = probe.found.get((CLUSTER, "connection"))
    if earlier is not None and not earlier.is_usable:
        return None
    for need in (*checklist.ESSENTIALS, "variables", "encryption"):
        if not probe.found[HERE, need].is_usable:
            probe.run(CLUSTER, "connection", partial(skipped, f"{need} on {HERE}"), _CONNECT)
            return None
    probe.begin(
        CLUSTER, "connection", f"Check that Ray runs at {address}. {_CONNECT}", probe.timeout
    )
    variables.set_aside(keep=("port_range", "peer_timeout"))
    os.environ.pop("RAY_ADDRESS", None)  # `address` has taken account of it
    try:
        if address != "auto":  # Ray would go on trying a closed port for minutes
            host, _, port = address.rpartition(":")
            socket.create_connection((host.strip("[]"), int(port))).close()
        from tensorwire.dag.compat.doctor import ClusterClient

        client = ClusterClient(address)
    except Exception as error:
        finding = failed(f"cannot connect to {address}: {describe(error)}", _CONNECT)
        probe.report(replace(finding, place=CLUSTER, check="connection"))
        return None
    probe.run(CLUSTER, "connection", partial(ok, client.address, address=client.address), _CONNECT)
    return client


def _list_nodes(nodes: Sequence["Node"]) -> Finding:
    summary = f"{len(nodes):,} alive; the driver is on {nodes[0].name}"
    return ok(summary, nodes=[node._asdict() for node in nodes])


def _place(node: "Node") -> str:
    return f"node {node.name}"


def _examine_nodes(probe: Probe, client: "ClusterClient", nodes: Sequence["Node"]) -> None:
    places = {place for place, _ in probe.found}
    seconds = _NODE_TIMEOUTS * probe.timeout
    probe.begin(CLUSTER, "node checks", _NODE, seconds + probe.timeout)
    answers = client.run_on_each(
        [node for node in nodes if _place(node) not in places],
        _this_package(),
        f"{_REMOTE_PACKAGE}.checklist.examine_machine",
        (probe.timeout, installed_version("tensorwire")),
        seconds,
    )
    for node, answer in answers:
        if isinstance(answer, BaseException):
            findings = [replace(failed(describe(answer), _NODE), check="worker")]
        else:
            findings = [Finding(**fields) for fields in answer]
        for finding in findings:
            probe.report(replace(finding, place=_place(node)))


def _this_package() -> bytes:
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for path in Path(__file__).parent.glob("*.py"):
            archive.writestr(f"{_REMOTE_PACKAGE}/{path.name}", path.read_bytes())
    return packed.getvalue()


def pairs(count: int) -> Iterator[tuple[int, int]]:
    """Each pair of nodes once, those that reach new nodes first.

    Node 0 is the driver's, which takes part in every graph. So a node's link to it comes before
    that node's others, and a fault there is not blamed on them."""
    for node in range(1, count):
        yield 0, node
        if node > 1:
            yield node - 1, node
    for distance in range(2, count):
        yield from ((node - distance, node) for node in range(distance + 1, count))


def _examine_links(
    probe: Probe, client: "ClusterClient", nodes: Sequence["Node"], most: int
) -> None:
    def is_usable_node(node: "Node") -> bool:
        needed = (probe.found.get((_place(node), need)) for need in checklist.ESSENTIALS)
        return all(finding is not None and finding.is_usable for finding in needed)

    def name(first: "Node", second: "Node") -> str:
        return f"within {first.name}" if first == second else f"{first.name} <-> {second.name}"

    local, *others = nodes
    if not is_usable_node(local):
        probe.run(LINKS, "coverage", partial(skipped, f"a working {_place(local)}"), _LINK)
        return
    usable = [local, *filter(is_usable_node, others)]
    cut_off: set[Node] = set()
    # With no other node, a graph on Ray's actors is still worth trying.
    for i, j in islice(
        pairs(len(usable)) if len(usable) > 1 else [(0, 0)], min(most, len(usable) ** 2)
    ):
        first, second = usable[i], usable[j]
        if obstacle := next((node for node in (first, second) if node in cut_off), None):
            check = partial(skipped, f"the link {name(local, obstacle)}")
        else:
            check = partial(_measure, client, first, second)
        if not probe.run(LINKS, name(first, second), check, _LINK).is_usable and first == local:
            cut_off.add(second)
    tried = [f for (place, _), f in probe.found.items() if place == LINKS and f.status != SKIPPED]
    tested = len(tried) if len(usable) > 1 else 0
    probe.run(LINKS, "coverage", partial(_coverage, len(nodes), len(usable), tested, most), _LINK)


def _measure(client: "ClusterClient", first: "Node", second: "Node") -> Finding:
    from tensorwire.dag import InputNode

    from .echo import GRAPH_OPTIONS, Echo, measure

    sender, reflector = client.actors(Echo, first, second)
    with InputNode() as is_large:
        seconds = sender.finish.bind(reflector.reflect.bind(sender.start.bind(is_large)))
    with seconds.compile(**GRAPH_OPTIONS) as graph:
        finding = measure(lambda is_large: graph.execute(is_large).get())
    return replace(finding, data={**finding.data, "nodes": [first.id, second.id]})


def _coverage(nodes: int, usable: int, tested: int, most: int) -> Finding:
    possible = nodes * (nodes - 1) // 2
    summary = f"tested {tested:,} of {counted(possible, 'pair')} of nodes"
    if not possible:
        summary = "one node, so there are no pairs to test"
    if usable < nodes:
        summary += f"; left out {counted(nodes - usable, 'node')} that cannot run a graph"
    if most < usable * (usable - 1) // 2:
        summary += f"; --max-links is {most:,}"
    return ok(summary, tested=tested, possible=possible)
