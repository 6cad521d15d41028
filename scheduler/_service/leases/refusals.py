"""Leaves a decision when a lease is refused more time or more hosts, as any refusal does."""

import contextlib
from collections.abc import Iterator

from scheduler._service.leases.owned import own_lease
from scheduler._service.placing.outcomes import new_decision, refusal_error
from scheduler._service.registry import Call
from scheduler.errors import NoValidHost


@contextlib.contextmanager
def refusal_recorded(
    call: Call, name: str, lease_id: str, key: str, **asked: int
) -> Iterator[None]:
    """`why` finds it by `key`, and not by the lease's instances, which were refused nothing."""
    try:
        yield
    except NoValidHost as refusal:
        request = {"lease": lease_id, "instances": [{"uuid": key}], **asked}
        with call.core.lock:
            project_id = own_lease(call, lease_id).project_id
            record = new_decision(call, name, project_id, request, refusal=str(refusal))
            with call.transaction() as transaction:
                decisions = call.core.replica.decisions(transaction.session)
                request_id = decisions.add(record, {key: None})
        raise refusal_error(call, record, request_id) from None
