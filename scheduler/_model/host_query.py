"""Picks hosts by what they are."""

from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field

from scheduler._model.input.parsing import CommaList, Name, Text, Value, as_list
from scheduler._model.specs import parse_requirement


def _parses(spec: str) -> str:
    parse_requirement(spec)
    return spec


Spec = Annotated[Text, AfterValidator(_parses)]
Capabilities = dict[Name, Annotated[tuple[Spec, ...], BeforeValidator(as_list)]]


class HostQuery(Value):
    capabilities: Capabilities = Field(default_factory=dict)
    #: `!TRAIT` asks for the hosts without it.
    traits: CommaList = ()
    topology: dict[Name, Name] = Field(default_factory=dict)
