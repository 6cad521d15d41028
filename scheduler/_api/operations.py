"""The calls as HTTP offers them. All of it follows from their declarations."""

import functools
import inspect
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, get_origin

from scheduler._client import Client, Json
from scheduler._model.input.documents import load_json
from scheduler._model.input.parsing import suggest
from scheduler._service import calls as calls  # declares them
from scheduler._service.registry import CALLS, Declaration
from scheduler.errors import InvalidRequest

PAGE, LARGEST_PAGE = 100, 1000


@dataclass(frozen=True)
class Operation:
    name: str
    declaration: Declaration

    @property
    def methods(self) -> list[str]:
        return ["GET", "POST"] if self.declaration.reads else ["POST"]

    @property
    def summary(self) -> str:
        return getattr(Client, self.name).__doc__ or f"{self.name.replace('_', ' ').capitalize()}."

    @property
    def lists(self) -> bool:
        return get_origin(self.declaration.result) is list

    @property
    def required(self) -> list[str]:
        return [name for name, one in self._parameters.items() if one.default is one.empty]

    def from_query(self, pairs: Iterable[tuple[str, str]]) -> Json:
        arguments: Json = {}
        for name, text in pairs:
            if name in arguments:
                raise InvalidRequest(f"{name[:80]}: is given twice")
            types = types_of(self._schemas.get(name, {"type": "string"}))
            is_json = text.startswith(("{", "[")) and not types <= {"string", "null"}
            try:
                arguments[name] = load_json(text) if is_json else text
            except ValueError as problem:
                raise InvalidRequest(f"{name}: is not JSON: {problem}") from None
        return arguments

    def run(self, client: Client, arguments: Json) -> Json | None:
        arguments = self._checked(arguments)
        # The methods make up the ids that let a call be sent again over the bus.
        method = getattr(client, self.name)
        if key := self.declaration.paged_by:
            size = _page_size(arguments.get("limit", PAGE))
            items = method(**arguments | {"limit": size + 1})
            return {"items": items[:size], "next": items[size - 1][key] if items[size:] else None}
        answer: Json | None = method(**arguments)
        return {"items": answer, "next": None} if self.lists else answer

    def _checked(self, arguments: Json) -> Json:
        for name in arguments.keys() - self._parameters.keys():
            hint = suggest(name, self._parameters)
            raise InvalidRequest(f"{name[:80]!r} is not an argument of {self.name}{hint}")
        given = {name: value for name, value in arguments.items() if value is not None}
        for name in self.required:
            if name not in given:
                raise InvalidRequest(f"{name}: is required")
        return given

    @functools.cached_property
    def _schemas(self) -> dict[str, Any]:
        return dict(self.declaration.arguments.model_json_schema()["properties"])

    @functools.cached_property
    def _signature(self) -> inspect.Signature:
        return inspect.signature(getattr(Client, self.name))

    @property
    def _parameters(self) -> dict[str, inspect.Parameter]:
        return dict(list(self._signature.parameters.items())[1:])


OPERATIONS = {name: Operation(name, one) for name, one in sorted(CALLS.items()) if one.rule}


def types_of(schema: Json) -> set[str | None]:
    return {side.get("type") for side in schema.get("anyOf", [schema])}


def _page_size(raw: object) -> int:
    if not (re.fullmatch("[0-9]{1,4}", str(raw)) and 1 <= (size := int(str(raw))) <= LARGEST_PAGE):
        raise InvalidRequest(f"limit: must be a whole number from 1 to {LARGEST_PAGE:,}")
    return size
