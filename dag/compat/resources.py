"""What Ray says of a cluster's resources, and of the actors that ask for them."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

import ray
from ray.core.generated import gcs_pb2
from ray.experimental import internal_kv

from ..runtime.driver.shortages import UNIT, Amounts, Claim

#: Ray's monitor makes up such a type for each node of a cluster that has no autoscaler.
_UNMANAGED_NODE_TYPE = re.compile(r"node_[0-9a-f]{56}")


def node_totals() -> dict[str, Amounts]:
    """With the bundles of placement groups, under the names that their actors ask for."""
    totals = ray._private.state.total_resources_per_node()
    return {node: _amounts(resources) for node, resources in totals.items()}


def living_actors() -> list[str]:
    return list(ray._private.state.actors(actor_state_name="ALIVE"))


def claims_of(actor_ids: Iterable[str]) -> dict[str, Claim]:
    """It leaves out the actors that are dead, or ask for nothing."""
    claims, accessor = {}, _accessor()
    for actor_id in actor_ids:
        if found := accessor.get_actor_info(ray.ActorID(bytes.fromhex(actor_id))):
            record = gcs_pb2.ActorTableData.FromString(found)
            amounts = _amounts(record.required_resources)
            if amounts and record.state != gcs_pb2.ActorTableData.DEAD:
                is_alive = record.state == gcs_pb2.ActorTableData.ALIVE
                node = record.address.node_id.hex() if is_alive else None
                claims[actor_id] = Claim(record.class_name.rpartition(".")[2], amounts, node)
    return claims


def may_grow() -> bool:
    """True unless it is known that no autoscaler runs."""
    if ray._private.worker.global_worker.node.is_head():  # `ray.init` has started this cluster
        return False
    status = internal_kv._internal_kv_get(ray._private.ray_constants.DEBUG_AUTOSCALING_STATUS)
    types = json.loads(status or "{}").get("autoscaler_report", {}).get("active_nodes")
    return not (types and all(map(_UNMANAGED_NODE_TYPE.fullmatch, types)))


def _accessor() -> Any:
    """`state.actors` leaves out the resources that its records have."""
    if hasattr(ray._private.state.state, "_connect_and_get_accessor"):
        return ray._private.state.state._connect_and_get_accessor()
    ray._private.state.total_resources_per_node()  # older releases connect at the first query
    return ray._private.state.state.global_state_accessor


def _amounts(resources: Mapping[str, float]) -> Amounts:
    return {name: units for name, amount in resources.items() if (units := int(amount * UNIT))}
