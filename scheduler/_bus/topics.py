"""The names on the bus."""

from scheduler._model.policy import encode_name

EXCHANGE = "scheduler"
VERSION = "1.0"
ANY = "scheduler-any"
CAPABILITIES = "scheduler-capabilities"


def topic_of(aggregate: str | None) -> str:
    return ANY if aggregate is None else f"scheduler.{encode_name(aggregate)}"
