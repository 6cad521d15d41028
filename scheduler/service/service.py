"""The service as its hosts see it: calls in, reports in, and upkeep between them."""

import time
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from oslo_log import log

from scheduler.errors import InvalidRequest, Unavailable
from scheduler.ledger.ledger import Ledger
from scheduler.model.context import Context
from scheduler.model.settings import Settings
from scheduler.service import calls as calls  # declares them
from scheduler.service.core import Core
from scheduler.service.registry import CALLS, Call, Forward
from scheduler.service.stacks import Stacks

LOG = log.getLogger(__name__)


class Service:
    """Safe to use from several threads."""

    methods: Collection[str] = CALLS.keys()

    def __init__(
        self,
        connection: str,
        settings: Settings,
        *,
        clock: Callable[[], float] = time.time,
        aggregates: Collection[str] = (),
        bus: Forward | None = None,
    ) -> None:
        self._ledger = Ledger(connection)
        self._core = Core(self._ledger, settings, clock, aggregates)
        self._bus = bus
        #: A version of the policy, and the complaints about it.
        self._reviewed: tuple[int, dict[str, int]] | None = None
        self.ledger_id, self.ledger_name = self._ledger.id, self._ledger.name

    def call(
        self,
        context: Mapping[str, Any],
        aggregate: str | None,
        method: str,
        arguments: Mapping[str, Any],
    ) -> Any:
        """Answer a call that came on the topic of `aggregate`, or on none."""
        call = Call(self._core, Context.of(context), aggregate, context, self._bus)
        return CALLS[method].run(call, arguments)

    def hear(self, broadcasts: Iterable[object], listened_until: float | None) -> None:
        """Take in broadcast reports. If no others were waiting, say as of when."""
        core, reports, problems = self._core, [], []
        for raw in broadcasts:
            try:
                reports.append(core.intake.parse(raw))
            except InvalidRequest as problem:
                problems.append(str(problem))
        for cause in problems:
            LOG.error("Dropping a bad %s", cause)
        with core.lock:
            if reports:
                core.replica.catch_up()
                core.intake.receive(reports, direct=False)
            if listened_until is not None:
                core.contacts.listened(listened_until)

    def stop_listening(self) -> None:
        """Broadcasts are being missed, so silence means nothing until `hear` says otherwise."""
        with self._core.lock:
            self._core.contacts.listened(None)

    def tend(self) -> set[str]:
        """Do what falls due between calls, and return the aggregates to serve now."""
        core = self._core
        with core.lock:
            core.refresh()
            core.contacts.save()
            return set(core.aggregates or core.replica.policy.aggregate_names)

    def complaints(self) -> dict[str, int]:
        """Load the stacks of the aggregates served, and say what is amiss, with its log level."""
        core, complaints = self._core, {}
        with core.lock:
            policy = core.replica.policy
            # Looking for a missing plugin scans every installed package, while calls wait.
            if self._reviewed and self._reviewed[0] == policy.version:
                return self._reviewed[1]
            for name in core.aggregates or policy.aggregate_names:
                try:
                    if name not in policy.aggregate_names:
                        complaints[f"aggregate {name!r} does not exist yet"] = log.WARNING
                    elif policy.governs(name):
                        core.stacks.serving(policy, name)
                except Unavailable as problem:
                    complaints[str(problem)] = log.ERROR
            self._reviewed = policy.version, complaints
        return complaints

    def reconfigure(self, settings: Settings) -> None:
        with self._core.lock:
            self._core.replica.reconfigure(settings)
            self._core.stacks = Stacks(settings.plugin_modules)
            self._reviewed = None
            self._core.contacts.check_again()

    def close(self) -> None:
        with self._core.lock:
            try:
                self._core.contacts.save(everything=True)
            except Unavailable as problem:
                LOG.warning("Could not save when hosts were last heard: %s", problem)
            self._ledger.close()
