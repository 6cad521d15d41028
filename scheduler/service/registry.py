"""A call is declared once, as a function. Its signature is its schema, in process and over RPC."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from pydantic import create_model

from scheduler.errors import Forbidden, InvalidRequest, Unavailable
from scheduler.model.context import FORWARDED, Context
from scheduler.model.parsing import Value, parse
from scheduler.service.core import Core
from scheduler.service.replica import Transaction

#: Sends a call to the worker of an aggregate: context, aggregate, method, arguments.
Forward = Callable[[Mapping[str, Any], str, str, Mapping[str, Any]], Any]
F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True, slots=True)
class Call:
    """A call in progress."""

    core: Core
    context: Context
    #: The aggregate on whose topic it arrived.
    topic: str | None
    #: The context as it came, to be passed on whole.
    raw_context: Mapping[str, Any]
    #: How to reach other workers, if this process is on a bus.
    bus: Forward | None

    @contextlib.contextmanager
    def transaction(self) -> Iterator[Transaction]:
        """A transaction, unless the caller has given up on this call and moved on."""
        with self.core.replica.transaction() as transaction:
            if transaction.session.abandoned_among(self.context.tries):
                raise Unavailable("the caller has abandoned this call")
            yield transaction

    def forward(self, aggregate: str, method: str, **arguments: Any) -> Any:
        assert self.bus, "a process that is not on a bus serves every aggregate"
        return self.bus({**self.raw_context, FORWARDED: True}, aggregate, method, arguments)


@dataclass(frozen=True, slots=True)
class Declaration:
    function: Callable[..., Any]
    arguments: type[Value]
    operators_only: bool

    def run(self, call: Call, arguments: Mapping[str, Any]) -> Any:
        with call.core.lock:
            call.core.refresh()
            call.core.abandon(call.context.abandoned)
        if self.operators_only and not call.context.is_operator:
            raise Forbidden(f"{self.function.__name__} needs the role admin or service")
        return self.function(call, **dict(parse(self.arguments, arguments, InvalidRequest)))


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
