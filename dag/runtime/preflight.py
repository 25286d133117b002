"""What the driver asks of each actor before it joins: where it is, and whether it can take part
in its groups. A member that failed later would leave the others waiting in their constructors."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

from ... import channels
from ...channels import AcceleratorContext, executions
from ...channels.accelerator.context import inherit, is_plain_cpu, registered_context
from ...channels.codec import Bundle
from ...channels.communicators.builtin import BuiltinCommunicator
from ...channels.control import tls
from ...channels.control.descriptors import naming_limits
from ...channels.control.sockets import PortRange
from ...channels.platform import Placement, current_host
from ..compiler.plan import GroupPlan
from .worker.cancelling import has_torch_peers

_logger = logging.getLogger("tensorwire")


@dataclass(frozen=True)
class Registration:
    """The driver's AcceleratorContext. One that the graph has no use for cannot make it fail."""

    bundle: Bundle | None
    is_needed: bool

    @classmethod
    def of_this_process(cls, is_needed: bool) -> "Registration":
        context = None
        try:
            context = registered_context()  # Ray's own function takes any class
            return cls(None if context is None else Bundle.of(context), is_needed)
        except Exception as error:
            if not is_needed:
                return cls(None, is_needed)
            if context is None:
                raise
            raise TypeError(f"the registered {context} cannot be pickled: {error}") from error

    @contextmanager
    def applied(self) -> Iterator[None]:
        with ExitStack() as stack:
            try:
                stack.callback(inherit(None if self.bundle is None else self.bundle.open()))
            except Exception:
                if self.is_needed:
                    raise
                _logger.debug("the driver's accelerator context cannot be loaded", exc_info=True)
            yield


@naming_limits()
def locate(_instance: object, registration: Registration) -> Placement:
    with registration.applied():
        is_in_group = has_torch_peers() or executions.has_named_groups()
        placement = current_host().placement()
        placement = replace(placement, requires_tls=tls.is_required(), is_in_group=is_in_group)
        return (
            placement if not registration.is_needed or is_plain_cpu() else _with_device(placement)
        )


def _with_device(placement: Placement) -> Placement:
    context = AcceleratorContext.get()
    placement = replace(placement, device=context.identify_device())
    if context is registered_context():
        return replace(placement, communicator=context.communicator_cls.__name__)
    try:
        _check_usable(context.communicator_cls)
    except Exception as error:
        return replace(placement, obstacle=str(error))
    return placement


def communicator_class(group: GroupPlan, context: AcceleratorContext) -> Any:
    return channels.CPUCommunicator if group.on_host else context.communicator_cls


def prepare_groups(
    _instance: object,
    registration: Registration,
    party: int,
    groups: Sequence[tuple[GroupPlan, type | None]],
    port_range: PortRange | None,
    peer_timeout: float,
) -> dict[int, Any]:
    """Takes the class of each group that was given one. Returns an id for those it leads."""
    ids = {}
    with registration.applied():
        for group, given in groups:
            kind: Any = given or communicator_class(group, AcceleratorContext.get())
            _check_usable(kind)
            if party != group.members[0]:
                continue
            if group.spans_hosts and hasattr(kind, "id_across_hosts"):
                ids[group.id] = kind.id_across_hosts(port_range, peer_timeout)
            else:
                ids[group.id] = kind.generate_communicator_id()
    return ids


def _check_usable(kind: type) -> None:
    if issubclass(kind, BuiltinCommunicator):
        kind.check_usable()
