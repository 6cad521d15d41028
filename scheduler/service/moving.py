"""What a move asks for, given what its instance was placed with."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from scheduler.engine.hints import OVERRIDES
from scheduler.errors import InvalidRequest
from scheduler.model.claim import Claim, Origin
from scheduler.model.parsing import Value, parse
from scheduler.model.policy import Policy
from scheduler.model.request import Instance, Request


class _Arguments(Value):
    request: Request


def move_request(policy: Policy, source: Claim, given: Mapping[str, Any]) -> Request:
    """The request for a move. What `given` leaves out stays as it was."""
    was = Origin.of(source).instance
    members = given.get("instances") or [{}]
    if not (isinstance(members, list) and len(members) == 1 and isinstance(members[0], Mapping)):
        raise InvalidRequest("request.instances: a move is for one instance")
    if given.get("count") not in (None, 1, "1"):
        raise InvalidRequest("request.count: a move is for one instance")
    kept = {
        "flavor": was.flavor,
        "image": {"id": was.image_id, "properties": was.image_properties},
        "project_id": was.project_id,
        "availability_zone": was.availability_zone,
        "group": was.group,
        "hints": {name: value for name, value in was.hints.items() if name not in OVERRIDES},
        "strict_hints": was.strict_hints,
    }
    # Another flavor, or a chosen host, may well belong in another aggregate.
    says_where = given.get("flavor") or members[0].get("flavor") or given.get("force_hosts")
    if not says_where and was.aggregate in policy.aggregate_names:
        kept["aggregate"] = was.aggregate
    member = {"uuid": was.uuid, "properties": was.properties, **members[0]}
    asked = {"request": {**kept, **given, "instances": [member]}}
    request = parse(_Arguments, asked, InvalidRequest).request
    if request.instances and request.instances[0].uuid != was.uuid:
        raise InvalidRequest(f"request.instances[0].uuid: is not {was.uuid!r}, which is to move")
    if was.project_id and request.project_id != was.project_id:
        raise InvalidRequest("request.project_id: a move cannot change it")
    return request


def leaving(instance: Instance, source: Claim) -> Instance:
    """An instance that keeps its flavor is migrating, so its own host will not do unless forced."""
    flavors = instance.flavor, Origin.of(source).instance.flavor
    new, old = (flavor.model_copy(update={"name": None}) for flavor in flavors)
    is_migration = new == old and not instance.force_hosts
    return replace(instance, leaves=source.host) if is_migration else instance
