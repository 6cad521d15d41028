"""Reads XML into elements that know their lines, which ElementTree's do not."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NoReturn, TypeVar
from xml.parsers import expat

from scheduler._model.input.parsing import suggest
from scheduler._replay.traces import read_text
from scheduler.errors import InvalidRequest

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Element:
    tag: str
    attributes: dict[str, str]
    #: Its file and line.
    where: str
    children: list["Element"] = field(default_factory=list)
    text: list[str] = field(default_factory=list)

    def refuse(self, problem: str) -> NoReturn:
        raise InvalidRequest(f"{self.where}: <{self.tag}>: {problem}") from None

    def holding(self, *tags: str) -> "Element":
        """Itself, if it holds nothing else: a misspelt element must not pass for an absent one."""
        if "".join(self.text).strip():
            self.refuse("must not hold text")
        for child in self.children:
            if child.tag not in tags:
                child.refuse(f"does not belong in <{self.tag}>{suggest(child.tag, tags)}")
        return self

    def each(self, tag: str) -> list["Element"]:
        """Its children, which must be one or more of this kind."""
        return self.holding(tag).children or self.refuse(f"has no <{tag}>")

    def optional(self, tag: str) -> "Element | None":
        found = [child for child in self.children if child.tag == tag]
        if found[1:]:
            found[1].refuse(f"is in <{self.tag}> twice")
        return found[0] if found else None

    def one(self, tag: str) -> "Element":
        return self.optional(tag) or self.refuse(f"has no <{tag}>")

    def value(self, name: str, read: Callable[[str], T]) -> T:
        """An attribute. The ValueError of `read` says what it must be."""
        if name not in self.attributes:
            self.refuse(f"needs the attribute {name!r}")
        text = self.attributes[name].strip()
        try:
            return read(text)
        except ValueError as problem:
            self.refuse(f"{name}: {problem}, not {text[:40]!r}")


def read_xml(path: str) -> Element:
    text, parser = read_text(path), expat.ParserCreate()
    # XML allows nothing before its declaration, but editors leave blank lines there.
    blank_lines = text[: len(text) - len(text.lstrip())].count("\n")
    opened = [Element("", {}, path)]

    def here() -> str:
        return f"{path}: line {blank_lines + parser.CurrentLineNumber}"

    def enter(tag: str, attributes: dict[str, str]) -> None:
        element = Element(tag, attributes, here())
        opened[-1].children.append(element)
        opened.append(element)

    def refuse_doctype(*_: object) -> None:
        raise InvalidRequest(f"{here()}: a DOCTYPE is not allowed, as it can define entities")

    parser.StartElementHandler = enter
    parser.EndElementHandler = lambda _: opened.pop()
    parser.CharacterDataHandler = lambda piece: opened[-1].text.append(piece)
    parser.StartDoctypeDeclHandler = refuse_doctype
    try:
        parser.Parse(text.lstrip(), True)
    except expat.ExpatError as problem:
        raise InvalidRequest(f"{here()}: is not XML: {expat.ErrorString(problem.code)}") from None
    return opened[0].children[0]
