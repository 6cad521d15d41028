"""Nova's objects and errors, as they are on its bus.

Only the fields named here are kept. The rest hold tokens, cells' URLs and user data.
"""

import json
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from scheduler._client import Json
from scheduler._integrations.nova.http_clients import Node, Placement
from scheduler._integrations.nova.nodes import NodeDirectory
from scheduler._model.input.parsing import Name, Names, Text, Value, as_list, parse
from scheduler.errors import InvalidRequest

CHECK_TYPE = "_nova_check_type"
# The conductor stalls on a later version than it knows.
_SELECTION_VERSION = "1.1"
# The conductor looks up a new instance's cell for itself, but needs a UUID here.
_NO_CELL = "ffffffff-ffff-4fff-8fff-ffffffffffff"


class NoValidHost(Exception):
    """The conductor rebuilds an error from its module, its name and its one argument."""

    __module__ = "nova.exception"

    def __init__(self, reason: str) -> None:
        super().__init__(f"No valid host was found. {reason}")
        self.kwargs = {"reason": reason}


class _NovaObject(Value, extra="ignore"):
    pass


class Flavor(_NovaObject):
    name: Text = ""
    vcpus: int
    memory_mb: int
    root_gb: int = 0
    ephemeral_gb: int = 0
    swap: int = 0
    extra_specs: dict[str, Text] = Field(default_factory=dict)


class Image(_NovaObject):
    id: Text = ""
    disk_format: Text = ""
    properties: dict[str, Any] = Field(default_factory=dict)


class RequestGroup(_NovaObject):
    """What a port, an accelerator or a PCI device needs."""

    requester_id: Name
    resources: dict[Name, int] = Field(default_factory=dict)
    required_traits: Names = ()
    forbidden_traits: Names = ()
    #: One of each list.
    aggregates: tuple[Names, ...] = ()
    forbidden_aggregates: Names = ()
    in_tree: Name | None = None


class _RequestLevelParams(_NovaObject):
    root_required: Names = ()
    root_forbidden: Names = ()
    same_subtree: tuple[Names, ...] = ()


class _Cell(_NovaObject):
    uuid: Name


class _Destination(_NovaObject):
    host: Text = ""
    node: Text = ""
    cell: _Cell | None = None
    allow_cross_cell_move: bool = False
    #: One of each of these lists, which are written with commas.
    aggregates: tuple[Text, ...] = ()
    forbidden_aggregates: Names = ()


class _Rules(_NovaObject):
    max_server_per_host: int | None = None


class ServerGroup(_NovaObject):
    uuid: Name
    policy: Name
    members: Names = ()
    hosts: Names = ()
    rules: _Rules = Field(_Rules(), validation_alias="_rules")


class _NumaCell(_NovaObject):
    pcpuset: tuple[int, ...] = ()


class _NumaTopology(_NovaObject):
    cells: tuple[_NumaCell, ...] = ()


class _PciRequest(_NovaObject):
    request_id: Text = ""
    spec: tuple[dict[str, Any], ...] = ()


class _PciRequests(_NovaObject):
    requests: tuple[_PciRequest, ...] = ()


class _Network(_NovaObject):
    network_id: Text = ""
    port_id: Text = ""


class _Networks(_NovaObject):
    objects: tuple[_Network, ...] = ()


class RequestSpec(_NovaObject):
    project_id: Name
    user_id: Name | None = None
    flavor: Flavor
    image: Image = Image()
    is_bfv: bool = False
    availability_zone: Text = ""
    requested_resources: tuple[RequestGroup, ...] = ()
    request_level_params: _RequestLevelParams = _RequestLevelParams()
    requested_destination: _Destination = _Destination()
    requested_networks: _Networks = _Networks()
    force_hosts: Names = ()
    force_nodes: Names = ()
    ignore_hosts: Annotated[tuple[Text | None, ...], Field(fail_fast=True)] = ()
    instance_group: ServerGroup | None = None
    numa_topology: _NumaTopology | None = None
    pci_requests: _PciRequests = _PciRequests()
    scheduler_hints: dict[str, Annotated[list[Any], BeforeValidator(as_list)]] = Field(
        default_factory=dict
    )

    @classmethod
    def of(cls, wrapped: object) -> "RequestSpec":
        return parse(cls, _unwrapped(wrapped), lambda cause: InvalidRequest(f"spec_obj.{cause}"))

    @property
    def is_rebuild(self) -> bool:
        return self.scheduler_hints.get(CHECK_TYPE) == ["rebuild"]

    @property
    def cell(self) -> str | None:
        """The one that the instance is in, if this is a move."""
        cell = self.requested_destination.cell
        return cell.uuid if cell else None


def selection_object(
    node: Node, spec: RequestSpec, directory: NodeDirectory, allocation_request: Json | None
) -> Json:
    return {
        "nova_object.name": "Selection",
        "nova_object.namespace": "nova",
        "nova_object.version": _SELECTION_VERSION,
        "nova_object.data": {
            "compute_node_uuid": node.uuid,
            "service_host": node.host,
            "nodename": node.name,
            # Any cell but its own would start a move across cells.
            "cell_uuid": directory.cell_of(node) or spec.cell or _NO_CELL,
            "limits": None,
            "availability_zone": directory.zone_of(node),
            "allocation_request": json.dumps(allocation_request),
            "allocation_request_version": Placement.microversion if allocation_request else None,
        },
    }


def _unwrapped(value: Any) -> Any:
    if isinstance(value, dict):
        fields = value.get("nova_object.data", value)
        return {key: _unwrapped(inner) for key, inner in fields.items()}
    return list(map(_unwrapped, value)) if isinstance(value, list) else value
