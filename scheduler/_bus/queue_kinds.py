"""Says which options to set when the broker refuses the kind of queue that they ask for."""

import contextlib
import uuid
from collections.abc import Iterator
from typing import Any

import amqp

from scheduler.errors import InvalidConfig

_OPTIONS = "[oslo_messaging_rabbit] rabbit_quorum_queue and rabbit_transient_quorum_queue"
_DENIED = "transient_nonexcl_queues"
_TRIAL_EXPIRES_MS = 10_000


def check_allowed(connection: Any, options: Any) -> None:
    """Raise InvalidConfig if the broker denies the queues that oslo.messaging is going to declare.

    It would retry without end, and leave a transient exchange that blocks the right options too.
    """
    if options.rabbit_transient_quorum_queue and (
        options.rabbit_quorum_queue or options.amqp_durable_queues
    ):
        return
    # Named as oslo.messaging's are, for a user whose permissions go by name.
    queue, arguments = f"reply_{uuid.uuid4().hex}", {"x-expires": _TRIAL_EXPIRES_MS}
    channel = connection.channel()
    try:
        with contextlib.suppress(amqp.ChannelError):  # such as a node's user, who may only publish
            channel.queue_declare(queue, durable=False, auto_delete=False, arguments=arguments)
            channel.queue_delete(queue)
    except amqp.AMQPError as problem:
        if _DENIED not in str(problem):
            raise
        raise InvalidConfig(
            f"the broker denies transient queues: set {_OPTIONS} to true, on every worker, agent "
            "and caller"
        ) from None
    channel.close()


@contextlib.contextmanager
def explaining_mismatch() -> Iterator[None]:
    """Raises InvalidConfig if the cause of a refusal is a queue or an exchange of another kind."""
    try:
        yield
    except amqp.AMQPError as problem:
        # oslo.messaging falls back to the transient kind, so the last error may not be the cause.
        causes = list(_chain(problem))
        mismatches = [cause for cause in causes if "inequivalent arg" in cause]
        is_final = isinstance(problem, amqp.PreconditionFailed) or _DENIED in "".join(causes)
        if not (mismatches and is_final):
            raise
        raise InvalidConfig(
            f"this bus was set up with other options. Give every worker, agent and caller the same "
            f"{_OPTIONS}, and change them only on an empty virtual host: {mismatches[-1]}"
        ) from None


def _chain(problem: BaseException | None) -> Iterator[str]:
    while problem:
        yield str(problem)
        problem = problem.__context__
