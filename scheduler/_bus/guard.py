"""Keeps workers with different ledgers off one bus, where each would give out the same GPUs.

Every worker declares one queue with its ledger's id in an argument, and holds it open. RabbitMQ
refuses a declaration whose arguments differ, so there is no race, and the queue goes with the last
worker.
"""

import re
from typing import Any

import amqp
from oslo_log import log

from scheduler.errors import InvalidConfig

LOG = log.getLogger(__name__)

QUEUE = "scheduler-ledger"
_PREFIX = "ledger."
# It outlasts a restart of the broker, so the workers that were there get their bus back.
_UNUSED_FOR_MS = 60_000


def hold_bus(channel: Any, ledger_id: str, ledger_name: str) -> None:
    """Hold the bus for this ledger while `channel` is open, or raise InvalidConfig."""
    arguments = {
        "x-queue-type": "classic",
        "x-expires": _UNUSED_FOR_MS,
        # RabbitMQ compares only the arguments that it knows. No message ever reaches this one.
        "x-dead-letter-exchange": _PREFIX + ledger_id,
    }
    try:
        channel.queue_declare(QUEUE, durable=True, auto_delete=True, arguments=arguments)
    except amqp.PreconditionFailed as problem:
        others = set(re.findall(rf"{_PREFIX}([0-9a-f-]{{36}})", str(problem))) - {ledger_id}
        raise InvalidConfig(
            f"refusing to serve: this bus belongs to another ledger ({', '.join(others)}), not to "
            f"{ledger_id} at {ledger_name}. Give all workers the same [database] connection"
        ) from None
    except amqp.NotFound as problem:
        # The cluster node that holds the queue is down. That must not stop every worker.
        LOG.warning("Cannot check that all workers share one ledger: %s", problem)
        return
    channel.basic_consume(QUEUE, no_ack=True, callback=lambda _: None)
