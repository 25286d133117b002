"""What a drawing shows, whatever it is drawn with: boxes, their actors and hosts, and arrows."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

from .. import text
from ..compiler.flow import DONE, DRIVER, INPUT, Flow, Step, Value
from ..compiler.mailbox import Batch
from ..compiler.plan import ChannelPlan, CollectiveOp, Compute, Plan, Read
from ..nodes.batching import Batching
from ..nodes.patterns import leaves
from .explain import reason_for
from .places import Places, host_of, is_pool, processes_of, with_replicas

#: In place of a transport, for a value that stays in its process.
LOCAL = "same actor"
#: The roles of arrows that carry a stream, and the state of a loop.
STREAM, NEXT_TURN = "stream", "next turn"
_LONGEST_NAME = 120


class Kind(Enum):
    INPUT = "input"
    STEP = "step"
    #: One box for the whole call, on no actor.
    COLLECTIVE = "collective"
    #: A part of a stream, a loop or a branch that is none of the user's steps.
    CONSTRUCT = "construct"
    OUTPUT = "output"


class Actor(NamedTuple):
    class_name: str
    number: int
    host: str = ""
    #: None unless it stands for replicas.
    replicas: int | None = None

    @property
    def name(self) -> str:
        name = f"{self.class_name}#{self.number}"
        return name if self.replicas is None else with_replicas(name, self.replicas)


class Box(NamedTuple):
    kind: Kind
    label: str
    actor: Actor | None = None
    #: What carries a collective.
    communicator: str = ""
    #: Whether it runs for each item or turn, and in batches.
    note: str = ""


class Arrow(NamedTuple):
    """Its ends are indexes of boxes."""

    source: int
    target: int
    #: Which of the source's values it carries, if there are several.
    part: str = ""
    is_after: bool = False
    #: Empty before compiling.
    transport: str = ""
    details: tuple[str, ...] = ()
    #: What it is to a stream, a loop or a branch.
    role: str = ""


@dataclass
class Sketch:
    """Boxes are in the order in which they run, so arrows lead forward unless there is a cycle."""

    boxes: list[Box] = field(default_factory=list)
    #: An ordered set.
    arrows: dict[Arrow, None] = field(default_factory=dict)
    #: Empty unless the graph spans hosts.
    driver_host: str = ""

    def add(self, box: Box) -> int:
        self.boxes.append(box)
        return len(self.boxes) - 1

    def connect(self, arrow: Arrow) -> None:
        self.arrows[arrow] = None


def shown(name: str) -> str:
    """On one line, and cut in the middle if it is very long."""
    name, half = text.printable(name), _LONGEST_NAME // 2
    return name if len(name) <= _LONGEST_NAME else f"{name[:half]}...{name[-half:]}"


def collective_label(label: str, kind: str, root: Actor) -> str:
    preposition = {"broadcast": "from", "reduce": "to"}.get(kind)
    return label if preposition is None else f"{label} {preposition} {root.name}"


def note_of(repeats: str, batch: Batch | Batching | None) -> str:
    return ", ".join(filter(None, (repeats, f"batches of {batch.max_size:,}" if batch else "")))


def branch_name(wanted: bool) -> str:
    return "if true" if wanted else "if false"


def actors_in(plan: Plan, places: Places) -> tuple[dict[int, Actor], str]:
    """By party, and the driver's host."""
    # Numbered, since two hosts may have one address.
    present = {n: host_of(plan, places, n) for n in range(len(plan.hosts)) if not is_pool(plan, n)}
    present |= {
        n: one.replica.host for n, one in places.items() if one.replica and not one.has_left
    }
    hosts = {process: f"host {host} ({places[process].host})" for process, host in present.items()}
    if len(set(present.values())) < 2:
        hosts = dict.fromkeys(hosts, "")
    actors = {}
    for party, actor in enumerate(plan.actors, start=1):
        processes = processes_of(plan, places, party)
        host = " and ".join(dict.fromkeys(hosts[process] for process in processes))
        count = len(processes) if is_pool(plan, party) else None
        actors[party] = Actor(actor.name, party, host, count)
    return actors, hosts[DRIVER]


def sketch_plan(flow: Flow, plan: Plan, places: Places, has_details: bool = False) -> Sketch:
    return _PlanSketcher(flow, plan, places, has_details).sketch()


class _PlanSketcher:
    """The flow says what each step takes, and the plan on which channel that arrives."""

    def __init__(self, flow: Flow, plan: Plan, places: Places, has_details: bool) -> None:
        self._flow = flow
        self._plan, self._places = plan, places
        self._has_details = has_details
        self._actors, driver_host = actors_in(plan, places)
        self._sketch = Sketch(driver_host=driver_host)
        self._step_boxes: list[int] = []
        self._input_boxes: dict[Value, int] = {}

    def sketch(self) -> Sketch:
        calls = {party: self._calls(party) for party in self._actors}
        for index, step in enumerate(self._flow.steps):
            self._add_step(index, step, *next(calls[step.party]))
        self._add_outputs()
        return self._sketch

    def _calls(self, party: int) -> Iterator[tuple[Compute, dict[int, ChannelPlan]]]:
        """Each with the channel of every slot that the actor has read so far."""
        arrived = {}
        for operation in self._plan.actors[party - 1].operations:
            if isinstance(operation, Read):
                arrived[operation.slot] = self._plan.channels[operation.channel]
            elif isinstance(operation, Compute):
                yield operation, arrived

    def _add_step(
        self, index: int, step: Step, call: Compute, arrived: Mapping[int, ChannelPlan]
    ) -> None:
        slots = leaves([*call.args, *call.kwargs.values(), *call.after])
        taken = [
            (self._box_of(operand), operand, arrived.get(slot))
            for operand, slot in zip(step.operands(), slots, strict=True)
            if type(operand) is Value
        ]
        if step.collective is None:
            box = self._sketch.add(Box(Kind.STEP, step.label, self._actors[step.party]))
        elif step.collective.first == index:
            assert isinstance(call, CollectiveOp)
            label = collective_label(step.label, step.method, self._actors[call.root])
            name = self._plan.groups[call.group].short_name
            box = self._sketch.add(Box(Kind.COLLECTIVE, label, None, name))
        else:
            box = self._step_boxes[step.collective.first]
        self._step_boxes.append(box)
        for source, value, channel in taken:
            self._connect(source, box, value, channel, step.party)

    def _add_outputs(self) -> None:
        flow, plan = self._flow, self._plan
        results = (plan.channels[channel] for channel in plan.driver.results)
        arrived = dict(zip(flow.results(), results, strict=True))
        ends = [
            (f"output[{index}]" if flow.is_multi_output else "output", leaves([output]))
            for index, output in enumerate(flow.outputs)
        ]
        if flow.also:
            ends.append(("also", iter(flow.also)))
        for label, parts in ends:
            taken = [(self._box_of(part), part) for part in parts if type(part) is Value]
            box = self._sketch.add(Box(Kind.OUTPUT, label))
            for source, value in taken:
                self._connect(source, box, value, arrived.get(value), DRIVER)

    def _box_of(self, value: Value) -> int:
        if value.step != INPUT:
            return self._step_boxes[value.step]
        if value not in self._input_boxes:
            self._input_boxes[value] = self._sketch.add(Box(Kind.INPUT, self._flow.describe(value)))
        return self._input_boxes[value]

    def _connect(
        self, source: int, target: int, value: Value, channel: ChannelPlan | None, reader: int
    ) -> None:
        is_after = value.part == DONE
        arrow = Arrow(source, target, self._part(value, reader), is_after)
        if channel is not None:
            arrow = arrow._replace(transport=self._plan.transport(channel, reader))
            if self._has_details:
                depth = f"depth {channel.route.capacity}"
                why = reason_for(self._plan, self._places, channel, reader)
                arrow = arrow._replace(details=(depth, *filter(None, why.split("; "))))
        elif not is_after and reader != DRIVER:
            boxes = self._sketch.boxes
            carrier = boxes[target].communicator or boxes[source].communicator
            arrow = arrow._replace(transport=carrier or LOCAL)
        self._sketch.connect(arrow)

    def _part(self, value: Value, reader: int) -> str:
        if value.step == INPUT or value.part == DONE:
            return ""
        assert isinstance(value.part, int)
        step = self._flow.steps[value.step]
        leaves_member = step.collective is not None and step.party != reader
        member = self._actors[step.party] if leaves_member else None
        return part_name(value.part if step.returns > 1 else None, member)


def part_name(index: int | str | None, member: Actor | None) -> str:
    """`member` is the actor whose result of a collective goes elsewhere."""
    words = ["" if index is None else f"[{index}]", "" if member is None else f"via {member.name}"]
    return " ".join(filter(None, words))
