"""Nova's scheduler RPC API. No argument and no context is ever logged whole."""

import contextlib
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

import oslo_messaging
from oslo_context.context import RequestContext
from oslo_log import log

from scheduler import errors
from scheduler._integrations.nova.api import Json
from scheduler._integrations.nova.mirror import Mirror
from scheduler._integrations.nova.objects import NoValidHost, RequestSpec
from scheduler._integrations.nova.selector import Ask, Selector
from scheduler._integrations.nova.vigil import GivenUp, Vigil

LOG = log.getLogger(__name__)

VERSION = "4.5"
#: The key under which the dispatcher adds the caller's timeout to a context.
PATIENCE = "scheduler_patience"

_Context = Mapping[str, Any]
_REFUSALS = (
    errors.NoValidHost,
    errors.HintNotHonored,
    errors.InvalidRequest,
    errors.Forbidden,
    errors.Conflict,
)


class Endpoint:
    target = oslo_messaging.Target(version=VERSION)

    def __init__(self, selector: Selector, mirror: Mirror, vigil: Vigil) -> None:
        self._selector, self._mirror, self._vigil = selector, mirror, vigil

    @oslo_messaging.expected_exceptions(NoValidHost)  # type: ignore[untyped-decorator]
    def select_destinations(
        self,
        context: _Context,
        spec_obj: object = None,
        instance_uuids: Sequence[str] | None = None,
        return_objects: bool = False,
        return_alternates: bool = False,
        **_: object,
    ) -> list[list[Json]]:
        # Creating it puts the request's id on this thread's log lines.
        RequestContext(request_id=context.get("request_id"))
        try:
            if not (instance_uuids and return_objects):
                raise errors.InvalidRequest(f"only version {VERSION} of this call is served")
            spec = RequestSpec.of(spec_obj)
            ask = Ask(
                spec,
                instance_uuids,
                spec.user_id or context.get("user_id") or spec.project_id,
                context.get("request_id"),
                return_alternates,
                self._vigil.checker(_time_of(context), context.get(PATIENCE)),
            )
            selections = self._selector.select(ask)
        except Exception as problem:
            failure = problem
        else:
            for uuid, (own, *_others) in zip(instance_uuids, selections, strict=False):
                LOG.info("Server %s goes to %s", uuid, own["nova_object.data"]["nodename"])
            return selections
        # Out here, since the conductor shows administrators the whole chain of errors.
        raise _for_the_conductor(failure, instance_uuids) from None

    def update_aggregates(self, context: _Context, **_: object) -> None:
        self._mirror.note_new_aggregates()

    def delete_aggregate(self, context: _Context, **_: object) -> None:
        self._mirror.note_new_aggregates()

    def update_instance_info(self, context: _Context, host_name: str, **_: object) -> None:
        self._mirror.watch(self._roots_on(host_name), at_once=True)

    def delete_instance_info(self, context: _Context, host_name: str, **_: object) -> None:
        self._mirror.watch(self._roots_on(host_name), at_once=True)

    def sync_instance_info(
        self, context: _Context, host_name: str, instance_uuids: Sequence[str]
    ) -> None:
        roots = self._roots_on(host_name)
        if set(instance_uuids) != set().union(*map(self._mirror.survey.consumers_on, roots)):
            self._mirror.watch(roots, at_once=True)

    def note_mark(self, context: _Context, sent_at: float) -> None:
        self._vigil.note_mark(sent_at)

    def _roots_on(self, host: str) -> list[str]:
        return [node.uuid for node in self._mirror.survey.directory.nodes_on([host])]


def _time_of(context: _Context) -> float | None:
    with contextlib.suppress(KeyError, TypeError, ValueError):
        written = datetime.fromisoformat(context["timestamp"])
        return written.replace(tzinfo=written.tzinfo or UTC).timestamp()
    return None


def _for_the_conductor(failure: Exception, instances: object) -> NoValidHost:
    """As from nova-scheduler. Any other error would put a server that was to move in ERROR."""
    if isinstance(failure, _REFUSALS):
        LOG.info("Refusing %s: %s", instances, failure)
        return NoValidHost(str(failure))
    if isinstance(failure, GivenUp):
        LOG.warning("Claiming nothing for %s: %s", instances, failure)
        return NoValidHost(f"The scheduler claimed nothing: {failure}.")
    is_foreseen = isinstance(failure, errors.SchedulerError)
    LOG.error("Failing %s: %s", instances, failure, exc_info=None if is_foreseen else failure)
    # Its cause names hosts and addresses, which are not for users.
    return NoValidHost("The scheduler is unavailable. Try again, or see its log.")
