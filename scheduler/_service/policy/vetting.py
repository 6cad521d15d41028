"""Loads the stacks of an edit on the workers that would run them, whose plugins may differ."""

import contextlib
from collections.abc import Collection

from scheduler._model.input.parsing import Name
from scheduler._model.policy import Policy
from scheduler._model.stacks import StackSpec
from scheduler._service.registry import BETWEEN_WORKERS, Call, declare
from scheduler.errors import InvalidPolicy, Unavailable


def check_stacks(call: Call, before: Policy, after: Policy, named: Collection[str]) -> None:
    """Check the stacks `named`, and those that an aggregate is newly given."""
    users: dict[str, list[str]] = {name: [] for name in named}
    governed = before.governing
    for aggregate in after.governing:
        name = after.stack_of(aggregate)[0]
        if name in named or aggregate not in governed or before.stack_of(aggregate)[0] != name:
            users.setdefault(name, []).append(aggregate)
    for name, aggregates in users.items():
        if not _check_where_it_runs(call, name, after.stack(name), aggregates):
            _check_anywhere(call, name, after.stack(name))


@declare(BETWEEN_WORKERS)
def check_stack(call: Call, name: Name, stack: StackSpec) -> None:
    call.core.stacks.build(name, stack)


def _check_where_it_runs(call: Call, name: str, stack: StackSpec, users: list[str]) -> bool:
    """Every worker of those aggregates must load it. False if they have none."""
    if runs_here := any(map(call.core.serves, users)):
        check_stack(call, name, stack)
    asked = [_ask(call, topic, name, stack) for topic in _other_workers(call, users)]
    return runs_here or any(asked)


def _check_anywhere(call: Call, name: str, stack: StackSpec) -> None:
    """Nobody runs it yet, so one worker that could is enough."""
    try:
        check_stack(call, name, stack)
    except InvalidPolicy:
        for topic in _other_workers(call, None):
            with contextlib.suppress(InvalidPolicy):
                if _ask(call, topic, name, stack):
                    return
        raise


def _other_workers(call: Call, aggregates: Collection[str] | None) -> list[str]:
    """A topic for each worker of these aggregates, or of any, that are not served here."""
    core = call.core
    if not core.aggregates:
        return []
    with core.lock:
        workers = [one for one in core.replica.workers() if one.is_up(core.replica.clock())]
    topics = (
        [t for t in worker.topics if not core.serves(t) and (aggregates is None or t in aggregates)]
        for worker in workers
    )
    return sorted({min(theirs) for theirs in topics if theirs})


def _ask(call: Call, topic: str, name: str, stack: StackSpec) -> bool:
    """False if that worker has just gone."""
    try:
        call.forward(topic, "check_stack", name=name, stack=stack.written())
    except Unavailable:
        return False
    except InvalidPolicy as problem:
        raise InvalidPolicy(f"{problem} (on a worker of aggregate {topic!r})") from None
    return True
