"""Clients for the compute API and for Placement, which are reached with keystoneauth.

Any failure to get an answer is `Unavailable`.
"""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

from keystoneauth1 import adapter, exceptions, loading, session
from oslo_config import cfg

from scheduler._client import Json
from scheduler._integrations.nova.settings import naming_bad_values
from scheduler.errors import InvalidConfig, SchedulerError, Unavailable

#: A configuration, and a section of it that may have credentials.
Section = tuple[cfg.ConfigOpts, str]

_TIMEOUT_S = 30
# As many as there are threads that answer calls, and those that read the mirror.
_CONNECTIONS = 80
_LONGEST_CAUSE = 300
# Nova's own default.
_INTERFACES = ["internal", "public"]

_BAD_REQUEST, _NOT_FOUND, _CONFLICT = 400, 404, 409
# The answer for a node whose cell is out, which must not hide the other cells.
_FAILED = 500
_WITH_EXTRA_SPECS = "2.61"

#: Amounts by resource class, for each provider's UUID or each consumer's.
Allocations = dict[str, dict[str, int]]

#: Calls a function with some arguments, again and again while the outcome is `Unavailable`.
Retry = Callable[..., Any]
_MOST_TRIES = 10


class Rejected(Exception):
    """An answer with one of the statuses that the caller expects."""

    def __init__(self, status: int, text: str) -> None:
        super().__init__(text)
        self.status = status


class Api:
    service_type: ClassVar[str]
    microversion: ClassVar[str]
    title: ClassVar[str]

    def __init__(self, endpoint: adapter.Adapter) -> None:
        self._endpoint = endpoint

    @classmethod
    def connect(cls, own: Section, *others: Section) -> Self:
        """With the credentials of the first section that has any. `own` may name the endpoint."""
        sections = own, *others
        for conf, name in sections:
            loading.register_session_conf_options(conf, name)
            loading.register_auth_conf_options(conf, name)
            loading.register_adapter_conf_options(conf, name)
        with naming_bad_values():
            conf, name = _with_credentials(sections)
            try:
                auth = loading.load_auth_from_conf_options(conf, name)
            except exceptions.ClientException as problem:
                raise InvalidConfig(f"[{name}]: {problem}") from None
            timeout = conf[name].timeout or _TIMEOUT_S
            http = loading.load_session_from_conf_options(conf, name, auth=auth, timeout=timeout)
            for scheme in ("http://", "https://"):
                http.mount(scheme, session.TCPKeepAliveAdapter(pool_maxsize=_CONNECTIONS))
            given, borrowed = own[0][own[1]], conf[name]
            return cls(
                adapter.Adapter(
                    http,
                    service_type=cls.service_type,
                    interface=given.valid_interfaces or borrowed.valid_interfaces or _INTERFACES,
                    region_name=given.region_name or borrowed.region_name,
                    endpoint_override=given.endpoint_override
                    or (borrowed.endpoint_override if name == own[1] else None),
                )
            )

    def _request(
        self,
        method: str,
        path: str,
        expected: Collection[int] = (),
        microversion: str | None = None,
        **options: Any,
    ) -> Json:
        version = f"{self.service_type} {microversion or self.microversion}"
        headers = {"OpenStack-API-Version": version, "Accept": "application/json"}
        try:
            answer = self._endpoint.request(
                path, method, headers=headers, raise_exc=False, **options
            )
            if answer.ok:
                return dict(answer.json()) if answer.content else {}
        except (exceptions.ClientException, ValueError) as problem:
            raise Unavailable(f"{self.title} cannot be used: {problem}") from None
        if answer.status_code in expected:
            raise Rejected(answer.status_code, answer.text)
        cause = f"{answer.status_code} {' '.join(answer.text.split())[:_LONGEST_CAUSE]}"
        raise Unavailable(f"{self.title} answers {method} {path} with {cause}")


def _with_credentials(sections: Sequence[Section]) -> Section:
    for conf, name in sections:
        if conf[name].auth_type or conf[name].auth_section:
            return conf, name
    raise InvalidConfig(
        f"[{sections[0][1]}] has no auth_type: give it credentials, or name nova.conf in "
        "[nova] config_files"
    )


class Node(NamedTuple):
    #: Also that of its root provider.
    uuid: str
    name: str
    #: The host of its compute service. With Ironic, many nodes share one.
    host: str
    facts: dict[str, Any]


class Service(NamedTuple):
    is_up: bool
    disabled: str | None = None


class Aggregate(NamedTuple):
    uuid: str
    name: str
    hosts: frozenset[str]
    metadata: dict[str, str]


class Compute(Api):
    """Nova's compute API, for what Placement does not know."""

    service_type = "compute"
    # From 2.88, listing hypervisors can make a call to each of them.
    microversion = "2.53"
    title = "the compute API"

    def nodes(self) -> list[Node] | None:
        """None if they can only be asked for one by one."""
        try:
            return list(map(_node, self._pages("/os-hypervisors/detail", "hypervisors", [_FAILED])))
        except Rejected:
            return None

    def node(self, uuid: str) -> Node | None:
        """None for a provider that is not Nova's, or whose host is in no cell that answers."""
        try:
            return _node(
                self._request("GET", f"/os-hypervisors/{uuid}", [_NOT_FOUND, _FAILED])["hypervisor"]
            )
        except Rejected:
            return None

    def services(self) -> dict[str, Service]:
        found = self._request("GET", "/os-services", params={"binary": "nova-compute"})
        if "services" not in found:
            raise InvalidConfig("[nova] endpoint_override: must end in the API's version, /v2.1")
        return {one["host"]: _service(one) for one in found["services"]}

    def aggregates(self) -> list[Aggregate]:
        return [
            Aggregate(one["uuid"], one["name"], frozenset(one["hosts"]), one["metadata"])
            for one in self._request("GET", "/os-aggregates")["aggregates"]
        ]

    def flavors(self) -> list[Json]:
        return list(
            self._pages("/flavors/detail", "flavors", (), _WITH_EXTRA_SPECS, is_public="none")
        )

    def _pages(
        self,
        path: str,
        key: str,
        expected: Collection[int],
        version: str | None = None,
        **query: str,
    ) -> Iterator[Json]:
        # The link itself may name a host that only the API's proxy can reach.
        while True:
            page = self._request("GET", path, expected, version, params=query)
            yield from page[key]
            if not (page[key] and page.get(f"{key}_links")):
                return
            query = query | {"marker": page[key][-1]["id"]}


def _node(found: Json) -> Node:
    keys = "hypervisor_type", "hypervisor_version", "hypervisor_hostname", "host_ip", "cpu_info"
    facts = {key: found[key] for key in keys if found.get(key)}
    return Node(found["id"], found["hypervisor_hostname"], found["service"]["host"], facts)


def _service(found: Json) -> Service:
    reason = f": {found['disabled_reason']}" if found.get("disabled_reason") else ""
    is_disabled = found["status"] != "enabled"
    return Service(found["state"] == "up", f"by Nova{reason}" if is_disabled else None)


class ProviderRef(NamedTuple):
    uuid: str
    name: str
    parent: str | None
    root: str
    #: It rises with every change, except that deleting an allocation leaves it as it was.
    generation: int


class Provider(NamedTuple):
    listed: ProviderRef
    inventories: dict[str, Json]
    traits: frozenset[str]
    aggregates: frozenset[str]


class ConsumerState(NamedTuple):
    """What one consumer has."""

    allocations: Allocations
    generation: int | None


class NoRoom(Exception):
    """Its text names the provider."""


class _ConsumerChanged(Exception):
    pass


class _ConcurrentUpdate(Exception):
    """Others were writing to the same providers, and Placement gave up."""


class Placement(Api):
    """It is read and written, and never asked for candidates.

    Reading a provider that has gone raises `Rejected`.
    """

    service_type = "placement"
    microversion = "1.36"
    title = "Placement"

    def providers(self, in_tree: str | None = None) -> list[ProviderRef]:
        found = self._request("GET", "/resource_providers", params={"in_tree": in_tree})
        keys = "uuid", "name", "parent_provider_uuid", "root_provider_uuid", "generation"
        return [ProviderRef(*map(one.__getitem__, keys)) for one in found["resource_providers"]]

    def provider(self, listed: ProviderRef) -> Provider:
        inventories = self._part(listed.uuid, "inventories")
        aggregates = frozenset(self._part(listed.uuid, "aggregates"))
        return Provider(listed, inventories, self.traits(listed.uuid), aggregates)

    def traits(self, provider: str) -> frozenset[str]:
        return frozenset(self._part(provider, "traits"))

    def usages(self, provider: str) -> dict[str, int]:
        return self._part(provider, "usages")

    def consumers(self, provider: str) -> Allocations:
        return _amounts(self._part(provider, "allocations"))

    def consumer(self, consumer: str) -> ConsumerState:
        found = self._request("GET", f"/allocations/{consumer}")
        return ConsumerState(_amounts(found["allocations"]), found.get("consumer_generation"))

    def allocate(self, wanted: Mapping[str, ConsumerState], project_id: str, user_id: str) -> None:
        """Replace what these consumers have, all or none."""
        body = {
            consumer: {
                "allocations": as_request(allocations),
                "consumer_generation": generation,
                "project_id": project_id,
                "user_id": user_id,
            }
            for consumer, (allocations, generation) in wanted.items()
        }
        try:
            self._request("POST", "/allocations", (_BAD_REQUEST, _CONFLICT), json=body)
        except Rejected as answer:
            # Both kinds of race have one code, so Nova too tells them apart by their words.
            if "consumer generation conflict" in str(answer):
                raise _ConsumerChanged from None
            if "placement.concurrent_update" in str(answer):
                raise _ConcurrentUpdate from None
            if answer.status == _BAD_REQUEST and "resource provider" not in str(answer):
                raise SchedulerError(f"Placement rejects the allocations: {answer}") from None
            raise NoRoom(str(answer)) from None

    def _part(self, provider: str, part: str) -> Json:
        found: Json = self._request("GET", f"/resource_providers/{provider}/{part}", [_NOT_FOUND])
        return found[part]  # type: ignore[no-any-return]


class AllocationWriter:
    """Writes a request's allocations to Placement, all or none, and can take them back."""

    def __init__(
        self, placement: Placement, new: Mapping[str, Allocations], owner: tuple[str, str]
    ) -> None:
        """`new` is by instance, and `owner` is a project and a user."""
        self._placement, self._new, self._owner = placement, new, owner
        #: Only an instance that is being evacuated has anything, and it keeps that too.
        self._before = {uuid: ConsumerState({}, None) for uuid in new}

    def write(self, retry: Retry) -> None:
        """Raises NoRoom."""
        for _ in range(_MOST_TRIES):
            wanted = {uuid: self._wanted(uuid) for uuid in self._new}
            try:
                retry(self._placement.allocate, wanted, *self._owner)
                return
            except _ConsumerChanged:
                found = retry(self._read)
                if all(self._is_written(*pair) for pair in found.items()):
                    return  # by an earlier try, whose answer was lost
                self._before = found
            except _ConcurrentUpdate:
                continue
        raise Unavailable(f"Placement lost {_MOST_TRIES} races to write the allocations")

    def undo(self, retry: Retry) -> None:
        """Safe whatever became of `write`, since it takes back only what it finds written."""
        for _ in range(_MOST_TRIES):
            restored = {
                uuid: found._replace(allocations=self._before[uuid].allocations)
                for uuid, found in retry(self._read).items()
                if self._is_written(uuid, found)
            }
            with contextlib.suppress(_ConsumerChanged, _ConcurrentUpdate):
                if restored:
                    retry(self._placement.allocate, restored, *self._owner)
                return
        raise Unavailable(f"Placement lost {_MOST_TRIES} races to take the allocations back")

    def _wanted(self, uuid: str) -> ConsumerState:
        held, generation = self._before[uuid]
        return ConsumerState(self._new[uuid] | held, generation)

    def _is_written(self, uuid: str, found: ConsumerState) -> bool:
        return found.allocations == self._wanted(uuid).allocations

    def _read(self) -> dict[str, ConsumerState]:
        return {uuid: self._placement.consumer(uuid) for uuid in self._new}


def as_request(allocations: Allocations) -> Json:
    return {provider: {"resources": amounts} for provider, amounts in allocations.items()}


def _amounts(allocations: Json) -> Allocations:
    return {key: entry["resources"] for key, entry in allocations.items()}
