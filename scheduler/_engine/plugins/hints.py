"""The hints that plugins declare, and the checking of their values."""

import itertools
import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, Literal

from jsonschema import Draft202012Validator, SchemaError
from jsonschema.exceptions import best_match
from pydantic import Field, field_validator
from referencing import Registry

from scheduler._model.input.parsing import Name, Properties, Text, Value
from scheduler.errors import InvalidRequest

HONORED, MISSED, IGNORED = "honored", "not honored", "ignored"
_ERRORS_WEIGHED = 100


class Hint(Value):
    name: Name
    description: Text
    values: Properties = Field(default_factory=dict, alias="schema")
    plugin: Name
    kind: Literal["hard", "soft"]

    @field_validator("values")
    @classmethod
    def _is_a_schema(cls, schema: dict[str, Any]) -> dict[str, Any]:
        try:
            Draft202012Validator.check_schema(schema)
        except SchemaError as problem:
            raise ValueError(problem.message) from None
        return schema

    @cached_property
    def _validator(self) -> Draft202012Validator:
        # Without a registry of its own, a $ref would be fetched from the network.
        return Draft202012Validator(self.values, registry=Registry())

    def read(self, value: Any) -> Any:
        """The value as its plugin gets it. Raises InvalidRequest if the schema refuses it."""
        problem = best_match(itertools.islice(self._validator.iter_errors(value), _ERRORS_WEIGHED))
        if problem is None:
            return value
        # On a command line and in Nova's API, every value is text.
        decoded = _decoded(value)
        if decoded is not None and self._validator.is_valid(decoded):
            return decoded
        where = problem.json_path.removeprefix("$")
        raise InvalidRequest(f"request.hints.{self.name}{where}: {problem.message[-200:]}")

    def to_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json", by_alias=True)


STACK = Hint(
    name="stack",
    description="Decide by this stack, in place of the aggregate's own.",
    schema={"type": "string"},
    plugin="scheduler",
    kind="hard",
)
FILTERS = Hint(
    name="filters",
    description="Use these filters, written as in a fleet file, in place of the stack's own.",
    schema={"type": ["array", "string"]},
    plugin="scheduler",
    kind="hard",
)
#: The hints that change the stack itself, for one request.
OVERRIDES = {hint.name: hint for hint in (STACK, FILTERS)}


def worst(outcomes: Sequence[Mapping[str, str]]) -> dict[str, str]:
    """What became of each hint, over all the instances of a request."""
    missed = {name for one in outcomes for name, outcome in one.items() if outcome == MISSED}
    return {name: MISSED if name in missed else outcome for name, outcome in outcomes[0].items()}


def _decoded(value: object) -> Any:
    def refuse(constant: str) -> None:
        raise ValueError(constant)

    try:
        return json.loads(value, parse_constant=refuse) if isinstance(value, str) else None
    except (ValueError, RecursionError):
        return None
