"""Counts the connections and descriptors of real plans for many actors. No actor is started."""

import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

from tensorwire.channels.platform import Placement
from tensorwire.channels.transport.shm.mesh import relay_of
from tensorwire.channels.transport.tcp.wiring import wire
from tensorwire.dag import ClassMethodNode, InputNode, MultiOutputNode, Plan, allreduce
from tensorwire.dag.compiler import Sizing, make_plan, trace
from tensorwire.dag.compiler.flow import DRIVER

ACTORS_PER_HOST = 8


def _step(actor: int, *args: Any) -> Any:
    return ClassMethodNode("step", args, {}, {}, {"parent_class_node": actor}, "Actor")


def _pipeline(count: int, value: Any) -> Any:
    for actor in range(count):
        value = _step(actor, value)
    return value


def _fan_out(count: int, value: Any) -> Any:
    return MultiOutputNode([_step(actor, value) for actor in range(count)])


def _allreduce(count: int, value: Any) -> Any:
    return allreduce.bind([_step(actor, value) for actor in range(count)])[0]


SHAPES: dict[str, Callable[[int, Any], Any]] = {
    "pipeline": _pipeline,
    "fan-out": _fan_out,
    "allreduce": _allreduce,
}


class Counts(NamedTuple):
    connections: int
    #: Descriptors of sockets and arenas, and notifiers, while the graph runs.
    driver: int
    busiest_actor: int
    #: What the rendezvous leader of a remote host holds while the graph compiles.
    busiest_leader: int


def count(plan: Plan) -> Counts:
    wirings = wire([channel.route for channel in plan.channels], plan.hosts, DRIVER)
    held: dict[int, set[object]] = defaultdict(set)
    leaders = [0]
    for wiring in wirings:
        common: set[object] = set(wiring.peers)
        for route in wiring.routes:
            for party in (route.writer, *route.readers):
                peers = route.readers if party == route.writer else (party,)
                own = {("arena", route.writer), *(("notifier", p) for p in (route.writer, *peers))}
                held[party] |= own
                common |= own
        for party, keys in wiring.keys.items():
            held[party] |= set(keys)
        leaders.append(len(common) if wiring.host else 0)
    totals = [len(held[party]) + len(held[relay_of(party)]) for party in range(len(plan.hosts))]
    connections = sum(len(wiring.peers) for wiring in wirings) // 2
    return Counts(connections, totals[DRIVER], max(totals[1:]), max(leaders))


def plan_for(shape: str, actors: int) -> Plan:
    """The driver has a host to itself."""
    with InputNode() as value:
        flow, _ = trace(SHAPES[shape](actors, value), None)
    machines = ["driver", *(f"host {actor // ACTORS_PER_HOST}" for actor in range(actors))]
    return make_plan(flow, [Placement(machine, "", 0) for machine in machines], Sizing())


def main() -> None:
    print("| Graph | Actors | Connections | Driver | Busiest actor | Busiest leader | Planning |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for shape in SHAPES:
        for actors in (10, 100, 1000):
            start = time.perf_counter()
            plan = plan_for(shape, actors)
            wire([channel.route for channel in plan.channels], plan.hosts, DRIVER)
            took = f"{1000 * (time.perf_counter() - start):.0f} ms"
            cells = [shape, *(f"{number:,}" for number in (actors, *count(plan))), took]
            print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
