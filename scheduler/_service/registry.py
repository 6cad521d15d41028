"""A call is declared once, as a function. Its signature is its schema, in process and over RPC."""

import inspect
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from scheduler._model.input.limits import check_arguments
from scheduler._model.input.parsing import Value, parse, schema_of
from scheduler._service.access import ANYONE
from scheduler._service.call import Call
from scheduler._service.redaction import Redaction
from scheduler.errors import Forbidden, InvalidRequest, SchedulerError

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True, slots=True)
class Declaration:
    function: Callable[..., Any]
    arguments: type[Value]
    result: Any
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
            # To open an operator's call to somebody is to show them its hosts.
            is_redacted = self.rule == ANYONE and not call.access.sees_hosts
            return Redaction(call).of(answer, self.result) if is_redacted else answer
        except Exception as problem:
            kind = type(problem) if isinstance(problem, SchedulerError) else SchedulerError
            meter.count("call_errors", name, kind.__name__)
            raise
        finally:
            call.end()
            meter.time("call_seconds", time.monotonic() - began, name)

    def _answer(self, call: Call, arguments: Mapping[str, Any]) -> Any:
        call.disown_earlier_sends()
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
        _, *parameters = (signature := inspect.signature(function)).parameters.values()
        schema = schema_of(function.__name__, parameters)
        result = signature.return_annotation
        CALLS[function.__name__] = Declaration(function, schema, result, rule, reads, paged_by)
        return function

    return register
