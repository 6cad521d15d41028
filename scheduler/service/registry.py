"""A call is declared once, as a function. Its signature is its schema, in process and over RPC."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from pydantic import create_model

from scheduler.errors import Forbidden, InvalidRequest
from scheduler.model.parsing import Value, parse
from scheduler.service.access import Caller
from scheduler.service.core import Core

#: Sends a call to the worker of an aggregate: context, aggregate, method, arguments.
Forward = Callable[[Mapping[str, Any], str, str, Mapping[str, Any]], Any]
F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True, slots=True)
class Call:
    """A call in progress."""

    core: Core
    caller: Caller
    #: The aggregate on whose topic it arrived.
    topic: str | None
    context: Mapping[str, Any]
    #: How to reach other workers, if this process is on a bus.
    bus: Forward | None

    def forward(self, aggregate: str, method: str, **arguments: Any) -> Any:
        assert self.bus, "a process that is not on a bus serves every aggregate"
        return self.bus(self.context, aggregate, method, arguments)


@dataclass(frozen=True, slots=True)
class Declaration:
    function: Callable[..., Any]
    arguments: type[Value]
    operators_only: bool

    def run(self, call: Call, arguments: Mapping[str, Any]) -> Any:
        if self.operators_only and not call.caller.is_operator:
            raise Forbidden(f"{self.function.__name__} needs the role admin or service")
        parsed = parse(self.arguments, arguments, InvalidRequest)
        with call.core.lock:
            call.core.refresh()
        return self.function(call, **dict(parsed))


CALLS: dict[str, Declaration] = {}


def declare(*, operators_only: bool) -> Callable[[F], F]:
    def register(function: F) -> F:
        _, *parameters = inspect.signature(function).parameters.values()
        fields: dict[str, Any] = {
            p.name: (p.annotation, ... if p.default is p.empty else p.default) for p in parameters
        }
        schema = create_model(function.__name__, __base__=Value, **fields)
        CALLS[function.__name__] = Declaration(function, schema, operators_only)
        return function

    return register
