"""A call is declared once, as a function. Its signature is its schema, in process and over RPC."""

import contextlib
import inspect
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from scheduler._leases.planner import Planner
from scheduler._model.context import FORWARDED, Context
from scheduler._model.input.limits import check_arguments
from scheduler._model.input.parsing import Value, parse, schema_of
from scheduler._service.access import ANYONE, Access
from scheduler._service.core import Core
from scheduler._service.redaction import Redaction
from scheduler._service.replica import Transaction
from scheduler.errors import Forbidden, InvalidRequest, SchedulerError

#: Sends a call to the worker of an aggregate: context, aggregate, method, arguments.
Forward = Callable[[Mapping[str, Any], str, str, Mapping[str, Any]], Any]
F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Call:
    """A call in progress."""

    core: Core
    context: Context
    access: Access
    #: The aggregate on whose topic it arrived.
    topic: str | None
    #: The context as it came, to be passed on whole.
    raw_context: Mapping[str, Any]
    #: How to reach other workers, if this process is on a bus.
    bus: Forward | None

    def transaction(self) -> contextlib.AbstractContextManager[Transaction]:
        """A transaction, unless the caller has given up on this call and moved on."""
        return self.core.replica.transaction(self.context)

    def change_leases(self, work: Callable[[Planner], T]) -> T:
        return self.core.leasing.change(work, self.transaction, self.context.author)

    def forward(self, aggregate: str, method: str, **arguments: Any) -> Any:
        assert self.bus, "a process that is not on a bus serves every aggregate"
        context = {**self.raw_context, "request_id": self.context.request_id, FORWARDED: True}
        return self.bus(context, aggregate, method, arguments)


@dataclass(frozen=True, slots=True)
class Declaration:
    function: Callable[..., Any]
    arguments: type[Value]
    #: Its default access rule. A call between workers has none.
    rule: str | None
    #: It changes nothing, so HTTP offers it by GET too.
    reads: bool
    #: If it takes `after` and `limit`: the key of the last item that `after` is to be given.
    paged_by: str | None

    def run(self, call: Call, arguments: Mapping[str, Any]) -> Any:
        meter, name, began = call.core.meter, self.function.__name__, time.monotonic()
        try:
            answer = self._answer(call, arguments)
        except Exception as problem:
            kind = type(problem) if isinstance(problem, SchedulerError) else SchedulerError
            meter.count("call_errors", name, kind.__name__)
            raise
        finally:
            meter.time("call_seconds", time.monotonic() - began, name)
        # To open an operator's call to somebody is to show them its hosts.
        is_redacted = self.rule == ANYONE and not call.access.sees_hosts
        return Redaction(call.core).of(answer) if is_redacted else answer

    def _answer(self, call: Call, arguments: Mapping[str, Any]) -> Any:
        with call.core.lock:
            call.core.refresh()
            call.core.abandon(call.context.abandoned)
        name = self.function.__name__
        if self.rule:
            call.access.require(name, name)
            # Not between workers, who add to a request that has been let in.
            check_arguments(arguments)
        elif not call.context.forwarded:
            raise Forbidden(f"{name} is only for workers, to call each other")
        return self.function(call, **vars(parse(self.arguments, arguments, InvalidRequest)))


BETWEEN_WORKERS = None
CALLS: dict[str, Declaration] = {}


def declare(rule: str | None, reads: bool = False, paged_by: str | None = None) -> Callable[[F], F]:
    def register(function: F) -> F:
        _, *parameters = inspect.signature(function).parameters.values()
        schema = schema_of(function.__name__, parameters)
        CALLS[function.__name__] = Declaration(function, schema, rule, reads, paged_by)
        return function

    return register
