"""A request made ready to place, and its walk from aggregate to aggregate."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from scheduler._engine.choosing.routing import Purpose, Route, route
from scheduler._engine.choosing.search import Search
from scheduler._engine.fitting.fitter import Fitter
from scheduler._engine.fleet.table import HostTable
from scheduler._leases import inside
from scheduler._leases.book import Book
from scheduler._model.request import Instance, Request
from scheduler._service.leases.requests import within_lease
from scheduler._service.naming import named_aggregate, private_name
from scheduler._service.placing import tenancy
from scheduler._service.registry import Call
from scheduler._service.stacks.building import Stacks
from scheduler.errors import Conflict, Forbidden, SchedulerError, Unavailable

T = TypeVar("T")

_MOST_WALKS = 20
_FIELD = "request.aggregate"


class _PolicyChanged(Exception):
    pass


@dataclass(frozen=True, slots=True)
class Order:
    """A request as read under one version of the policy."""

    request: Request
    instances: list[Instance]
    route: Route
    version: int

    @classmethod
    def of(
        cls,
        table: HostTable,
        request: Request,
        topic: str | None = None,
        purpose: Purpose = "instances",
    ) -> "Order":
        instances = request.resolve(table.policy.flavors, table.countable, table.policy.pci_aliases)
        return cls(
            request, instances, route(table, instances, topic, purpose), table.policy.version
        )

    def check_policy(self, table: HostTable) -> None:
        """Start the walk again if the policy has moved on: each decision uses one version."""
        if table.policy.version != self.version:
            raise _PolicyChanged

    def search(
        self, book: Book, stacks: Stacks, aggregate: str, draw: str
    ) -> contextlib.AbstractContextManager[tuple[Search, list[Instance]]]:
        """The search in one aggregate, and the instances with their hints as it reads them."""
        self.check_policy(book.table)
        return search_in(book, stacks, self.route, aggregate, self.instances, draw)

    def forward(self, call: Call, aggregate: str, method: str, **arguments: Any) -> Any:
        """Take this step of the walk on a worker that serves the aggregate."""
        request = self.request.to_json()
        try:
            return call.forward(
                aggregate, method, request=request, version=self.version, **arguments
            )
        except SchedulerError:
            # The aggregate, or the flavor, may have just gone.
            with call.core.lock:
                call.core.replica.catch_up()
                self.check_policy(call.core.replica.table)
            raise


def as_meant(call: Call, request: Request) -> Request:
    """The request with ids, and with the project and the aggregate that the call implies."""
    for hint in request.hints:
        call.access.require(call.access.rule_of_hint(hint), f"the hint {hint!r}")
    tenancy.check_names_no_host(call, request)
    if call.access.is_tenant:
        request = tenancy.from_tenant(call, request)
    project_id = request.project_id or call.context.project_id
    own: dict[str, Any] = {"pci_aliases": {}, "sees": tenancy.sight_of(call, request)}
    if request.lease:
        named = request.aggregate and named_aggregate(call, request.aggregate, project_id, _FIELD)
        return within_lease(
            call, request.model_copy(update=own | {"aggregate": named}), request.lease
        )
    if not call.access.acts_for(project_id):
        raise Forbidden("request.project_id: the caller may act only for its own project")
    if aggregate := request.aggregate or call.topic:
        aggregate = named_aggregate(call, aggregate, project_id, _FIELD)
    return request.identified(project_id=project_id, aggregate=aggregate, **own)


def check_ids(table: HostTable, instances: Sequence[Instance]) -> None:
    """Hints and groups find instances by id, so one project must not pass for another's."""
    for instance in instances:
        for host in filter(None, map(table.get, table.hosts_of(instance.uuid))):
            claims = (claim for claim in host.binding() if claim.instance_uuid == instance.uuid)
            if any(claim.project_id not in (None, instance.project_id) for claim in claims):
                raise Conflict(f"instance {instance.uuid!r}: another project is using that id")


def walk(
    call: Call, request: Request, visit: Callable[[Order], T], purpose: Purpose = "instances"
) -> T:
    topic = call.topic
    if topic and request.aggregate == private_name(topic, request.project_id):
        topic = None  # it came by its short name, which a public aggregate has taken since
    for _ in range(_MOST_WALKS):
        with call.core.lock:
            order = Order.of(call.core.replica.table, request, topic, purpose)
        with contextlib.suppress(_PolicyChanged):
            return visit(order)
    raise Unavailable(f"the policy changed {_MOST_WALKS} times while the request was being placed")


def step(
    call: Call,
    request: Request,
    version: int,
    visit: Callable[[Order, str], T],
    purpose: Purpose = "instances",
) -> T:
    """One step of another worker's walk, in the aggregate on whose topic it came."""
    assert call.topic, "a step is sent to its aggregate"
    try:
        with call.core.lock:
            table = call.core.replica.table
            if table.policy.version != version:
                raise _PolicyChanged
            order = Order.of(table, request, call.topic, purpose)
        return visit(order, call.topic)
    except _PolicyChanged:
        raise Conflict("the policy has changed") from None


@contextlib.contextmanager
def search_in(
    book: Book,
    stacks: Stacks,
    way: Route,
    aggregate: str,
    instances: list[Instance],
    draw: str,
) -> Iterator[tuple[Search, list[Instance]]]:
    table, given = book.table, instances[0].hints
    stack = stacks.serving(table.policy, aggregate, given)
    hints = stack.read_hints(given) if given else given
    instances = [replace(instance, hints=hints, governed_by=aggregate) for instance in instances]
    lease = inside.active(book, instances[0].lease) if instances[0].lease else None
    with inside.room_of(book, lease) if lease else contextlib.nullcontext(table) as room:
        scope = room.named(h.host for h in lease.holds) if lease else way.scope(room, aggregate)
        yield Search(room, stack, scope, draw, Fitter(room, stack.takes_whole_hosts)), instances
