"""Answers `select_destinations`: claim here, allocate in Placement, confirm, and then answer."""

import contextlib
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import tenacity
from oslo_log import log

from scheduler._client import Client
from scheduler._integrations.nova import translation
from scheduler._integrations.nova.api import Json, Rejected
from scheduler._integrations.nova.booking import Booking
from scheduler._integrations.nova.mirror import Mirror
from scheduler._integrations.nova.objects import RequestSpec
from scheduler._integrations.nova.offering import Offer, selection_of
from scheduler._integrations.nova.placement import NoRoom, Placement
from scheduler._integrations.nova.settings import ANY_UNREAD_HINT, Settings
from scheduler._integrations.nova.tree import DISABLED
from scheduler.errors import (
    Conflict,
    HintNotHonored,
    NotFound,
    NoValidHost,
    SchedulerError,
    Unavailable,
)

LOG = log.getLogger(__name__)

T = TypeVar("T")

_MOST_CHOICES = 20
# A host that Placement refuses so often, though it is read afresh each time, is passed over.
_STRIKES = 3
_PAUSE_S = 0.5


@dataclass(frozen=True, slots=True)
class Ask:
    spec: RequestSpec
    instances: Sequence[str]
    user_id: str
    request_id: str | None
    wants_alternates: bool
    #: Raises once the conductor may have given up.
    check_awaited: Callable[[], None]


class _Outdated(Exception):
    """The choice rested on something that is no longer so."""

    def __init__(self, cause: str, suspects: Collection[str] = ()) -> None:
        super().__init__(cause)
        self.suspects = suspects


class Selector:
    def __init__(
        self, client: Client, placement: Placement, mirror: Mirror, settings: Settings
    ) -> None:
        self._client, self._placement = client, placement
        self._mirror, self._survey, self._settings = mirror, mirror.survey, settings

    def select(self, ask: Ask) -> list[list[Json]]:
        ask.check_awaited()
        translation.check_honoured(ask.spec, self._settings)
        self._persist(self._mirror.await_aggregates)
        if ask.spec.is_rebuild:
            return self._looking_twice(lambda: self._rebuild(ask.spec))
        self._persist(self._mirror.reread, self._in_doubt(ask))
        return self._looking_twice(lambda: self._place(ask))

    def _looking_twice(self, choose: Callable[[], T]) -> T:
        """Room may have come free since the mirror last looked."""
        with contextlib.suppress(NoValidHost):
            return choose()
        self._persist(self._mirror.catch_up)
        return choose()

    def _rebuild(self, spec: RequestSpec) -> list[list[Json]]:
        directory = self._survey.directory
        nodes = translation.requested_nodes(spec, directory) or []
        if len(nodes) != 1 or not (tree := self._survey.trees.get(nodes[0].uuid)):
            raise NoValidHost("a rebuild must name the one node that its server is on")
        try:
            verdict = self._persist(self._client.check_image, tree.name, translation.image_of(spec))
        except NotFound:
            raise NoValidHost("the server's host is not known") from None
        if verdict["refusal"]:
            raise NoValidHost(f"the server's host is {verdict['refusal']}")
        return [[selection_of(nodes[0], spec, directory, None)]]

    def _in_doubt(self, ask: Ask) -> set[str]:
        """The hosts on which the request itself shows that the mirror is behind."""
        survey, group = self._survey, ask.spec.instance_group
        # Before a move, the conductor has handed the source's allocation to the migration.
        roots = survey.holding(ask.instances) if ask.spec.cell else set()
        return roots.union(node.uuid for node in (survey.hiding(group) if group else ()))

    def _place(self, ask: Ask) -> list[list[Json]]:
        strikes = Counter[str]()
        for _ in range(_MOST_CHOICES):
            ask.check_awaited()
            request = translation.request_of(ask.spec, ask.instances, self._survey, self._settings)
            request["ignore_hosts"] += [host for host, n in strikes.items() if n >= _STRIKES]
            answer = self._claim(ask, request)
            selections = answer["selections"]
            roots = {self._survey.roots.get(one["host"], "") for one in selections}
            try:
                return self._book(ask, answer)
            except _Outdated as outdated:
                LOG.info("Choosing again for %s: %s", ask.instances[0], outdated)
                strikes.update(set(outdated.suspects or (one["host"] for one in selections)))
                if outdated.suspects:
                    self._persist(self._mirror.reread, roots)
                else:
                    self._mirror.watch(roots)  # which has the catching up read them
                    self._persist(partial(self._mirror.catch_up, at_any_cost=True))
            finally:
                self._mirror.watch(roots)
        raise Unavailable(f"{_MOST_CHOICES} choices in a row were outdated")

    def _claim(self, ask: Ask, request: Json) -> Json:
        # With a user's rights and no more, or a hint could lift the filters.
        user = {"user_id": ask.user_id, "project_id": ask.spec.project_id, "roles": ["member"]}
        client = self._client.acting_as(user | {"request_id": ask.request_id})
        if request["hints"]:
            known = self._persist(client.describe_hints)
            if ANY_UNREAD_HINT in self._settings.waived:
                on_route = self._persist(client.describe_hints, None, request | {"hints": {}})
                read = request["hints"].keys() & {hint["name"] for hint in on_route}
                request = request | {"hints": {name: request["hints"][name] for name in read}}
            soft = {hint["name"] for hint in known if hint["kind"] == "soft"}
            request = request | {"strict_hints": soft.isdisjoint(request["hints"])}
        try:
            return dict(self._persist(client.select_destinations, request))
        except Conflict:
            # The claim of where it was. It is foreign use there, for as long as Placement has it.
            if not [u for u in ask.instances if self._persist(self._client.release, u)["released"]]:
                raise
            self._mirror.watch(self._survey.holding(ask.instances))
        return self._claim(ask, request)

    def _book(self, ask: Ask, answer: Json) -> list[list[Json]]:
        """Whatever goes wrong, it leaves nothing behind."""
        selections, booking = answer["selections"], None
        try:
            if ignored := [name for name, fate in answer["hints"].items() if fate == "ignored"]:
                raise HintNotHonored(f"nothing reads the hint {ignored[0]!r}")
            offers = [self._offers(ask, one) for one in selections]
            own = {uuid: some[0] for uuid, some in zip(ask.instances, offers, strict=True)}
            self._check_traits({offer.node.uuid for offer in own.values()})
            ask.check_awaited()
            allocations = {uuid: offer.allocations for uuid, offer in own.items()}
            booking = Booking(self._placement, allocations, (ask.spec.project_id, ask.user_id))
            try:
                booking.write(self._persist)
            except NoRoom as refusal:
                booking = None  # nothing was written
                raise self._without_room(str(refusal), own.values()) from None
            self._confirm(selections)
            ask.check_awaited()
        except Exception:
            self._take_back(booking, selections)
            raise
        directory = self._survey.directory
        return [[offer.selection(ask.spec, directory) for offer in some] for some in offers]

    def _offers(self, ask: Ask, selection: Json) -> list[Offer]:
        own, *others = (Offer.of(offered, self._survey) for offered in selection["offers"])
        if not own:
            raise _Outdated("this gateway has yet to see the providers that were chosen")
        cell_of = self._survey.directory.cell_of
        alternates = [one for one in others if one and cell_of(one.node) == cell_of(own.node)]
        return [own, *alternates][: self._settings.max_attempts if ask.wants_alternates else 1]

    def _check_traits(self, roots: Collection[str]) -> None:
        """Placement would take an allocation on a host that was disabled a moment ago."""
        for tree in filter(None, map(self._survey.trees.get, roots)):
            try:
                traits = self._persist(self._placement.traits, tree.uuid)
            except Rejected:
                raise _Outdated(f"{tree.name} has gone") from None
            if DISABLED in tree.root.traits - traits:
                # Only a poll reads its service, which this gateway would go on calling disabled.
                raise _Outdated(f"{tree.name} has been enabled")
            if DISABLED in traits or traits != tree.root.traits:
                raise _Outdated(f"the traits of {tree.name} have changed", [tree.name])

    def _without_room(self, cause: str, offers: Collection[Offer]) -> _Outdated:
        trees = self._survey.trees
        named = (o.node.uuid for o in offers if any(uuid in cause for uuid in o.allocations))
        suspects = [trees[root].name for root in named if root in trees]
        return _Outdated(f"Placement has no room: {' '.join(cause.split())}", suspects)

    def _confirm(self, selections: list[Json]) -> None:
        for one in selections:
            try:
                self._client.confirm(one["instance_uuid"], one["claim_id"])
            except (Conflict, NotFound) as problem:
                raise _Outdated(str(problem), [one["host"]]) from None
            except Unavailable as problem:
                # Placement has the allocations, so the mirror will confirm them.
                LOG.warning("Answering unconfirmed for %s: %s", one["instance_uuid"], problem)
                return

    def _take_back(self, booking: Booking | None, selections: list[Json]) -> None:
        try:
            try:
                if booking:
                    booking.undo(self._persist)
            finally:
                for one in selections:
                    self._client.release(one["instance_uuid"], one["claim_id"])
        except (SchedulerError, NoRoom) as problem:
            uuids = ", ".join(one["instance_uuid"] for one in selections)
            LOG.error("Room may stay taken for %s, until they are deleted: %s", uuids, problem)

    def _persist(self, action: Callable[..., T], *arguments: Any) -> T:
        """Ride out the restart of a worker, or of Placement."""
        return tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(Unavailable),
            stop=tenacity.stop_after_delay(self._settings.outage_timeout),
            wait=tenacity.wait_fixed(_PAUSE_S),
            reraise=True,
        )(action, *arguments)
