"""Several actors that can each run the same steps."""

from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

from .base import Adopters, DAGNode, as_node, is_collection
from .patterns import capture
from .steps import PARENT_CLASS_NODE_KEY, StepNode


def check_actors(actors: Iterable[Any], where: str) -> tuple[Any, ...]:
    if Adopters.is_actor(actors) or not is_collection(actors):
        raise TypeError(f"{where} takes a list of actors, not {actors!r}")
    listed = tuple(actors)
    for actor in listed:
        if not Adopters.is_actor(actor):
            raise TypeError(f"{where} takes the handles that .remote() returns, not {actor!r}")
    if not listed:
        raise ValueError(f"{where} needs at least one actor")
    if len(set(listed)) < len(listed):
        raise ValueError(f"{where} was given the same actor twice")
    return listed


class Replicas:
    """Actors that can each run the same steps. Bind their methods as those of one actor.

    Each call goes to the replica with the fewest calls unanswered. With a `key`, which is a node,
    calls with equal keys go to the same replica. `graph.set_replicas` changes the actors.
    """

    def __init__(self, actors: Iterable[Any], key: DAGNode | None = None) -> None:
        self._actors = check_actors(actors, "Replicas")
        self._name = Adopters.actor_name(self._actors[0])
        self._key = None if key is None else as_node(key)
        if key is not None and self._key is None:
            raise TypeError(f"the key of Replicas must be a node, such as inp.user, not {key!r}")
        #: For each method that has been bound, what another actor's must have in common with it.
        self._bound: dict[str, tuple[Any, ...]] = {}

    def __getattr__(self, name: str) -> "ReplicatedMethod":
        if "_bound" not in vars(self) or name.startswith("__"):
            raise AttributeError(name)
        self._traits(self._actors[0], name)
        return ReplicatedMethod(self, name, {})

    def __repr__(self) -> str:
        return f"Replicas({self._name}, {len(self._actors)})"

    def _traits(self, actor: Any, name: str) -> tuple[Any, ...]:
        if (traits := Adopters.method_traits(actor, name)) is None:
            raise AttributeError(f"the replica {Adopters.actor_name(actor)} has no method {name!r}")
        return traits

    def _check(self, actors: Iterable[Any], names: Iterable[str]) -> None:
        """One plan serves all the replicas."""
        for name in names:
            for actor in actors:
                pairs = zip(self._traits(actor, name), self._bound[name], strict=True)
                if any(one != other and None not in (one, other) for one, other in pairs):
                    raise TypeError(
                        f"{Adopters.actor_name(actor)}.{name} cannot be a replica of "
                        f"{self._name}.{name}: they must have the same num_returns and the same "
                        "@batched limits, and both be generators or neither"
                    )


class ReplicatedMethod:
    def __init__(self, replicas: Replicas, name: str, options: Mapping[str, Any]) -> None:
        self._replicas, self._name, self._options = replicas, name, options

    def options(self, **options: Any) -> "ReplicatedMethod":
        return ReplicatedMethod(self._replicas, self._name, {**self._options, **options})

    def bind(self, /, *args: Any, **kwargs: Any) -> Any:
        replicas, name = self._replicas, self._name
        first, *others = replicas._actors
        replicas._bound.setdefault(name, replicas._traits(first, name))
        replicas._check(others, [name])
        bound = Adopters.bind_method(first, name, args, kwargs, self._options)
        step: StepNode = (bound[0] if isinstance(bound, tuple) else bound)._call
        step._replicas = replicas
        # Its handle would keep the first actor alive after `set_replicas`.
        step._other[PARENT_CLASS_NODE_KEY] = capture(None, as_node)
        if replicas._key is not None:
            step._depend_on(replicas._key)
        return bound

    def remote(self, /, *_: Any, **__: Any) -> NoReturn:
        raise AttributeError(
            f"Replicas run steps only in a compiled graph; write .{self._name}.bind(...), or call "
            "one of the actors"
        )
