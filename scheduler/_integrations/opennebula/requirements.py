"""OpenNebula's boolean expressions, such as `HYPERVISOR = kvm & !(NAME = "old*")`."""

import fnmatch
import functools
import operator
import re
from collections import deque
from collections.abc import Callable

from scheduler._integrations.opennebula.objects import Host, Unplaceable, XmlObject

Predicate = Callable[[XmlObject], bool]

_INTEGER, _DECIMAL = "-?[0-9]{1,18}", r"-?[0-9]{1,18}(?:\.[0-9]+)?"
_WORD = r'[A-Za-z][0-9A-Za-z_]*|"[^"]*"'
_TOKEN = re.compile(rf"{_WORD}|{_DECIMAL}|! *=|@ *>|\S")
_COMPARISONS = {
    "=": operator.eq,
    "@>": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    ">": operator.gt,
}
_DEEPEST = 100


@functools.lru_cache(maxsize=1024)
def parse(expression: str) -> Predicate:
    tokens = deque(_TOKEN.findall(expression))
    if not tokens:
        return lambda _: True
    test = _chain(tokens, 0)
    if tokens:
        raise _unexpected(tokens[0], "& or |")
    return test


def _chain(tokens: deque[str], depth: int) -> Predicate:
    """Neither `&` nor `|` binds tighter: OpenNebula reads them from left to right."""
    first, rest = _operand(tokens, depth), []
    while tokens and tokens[0] in ("&", "|"):
        rest.append((tokens.popleft(), _operand(tokens, depth)))

    def test(one: XmlObject) -> bool:
        holds = first(one)
        for sign, other in rest:
            holds = (holds and other(one)) if sign == "&" else (holds or other(one))
        return holds

    return test


def _operand(tokens: deque[str], depth: int) -> Predicate:
    if depth > _DEEPEST:
        raise Unplaceable(f"is nested more than {_DEEPEST} deep")
    token = _take(tokens, f"{_WORD}|[!(]", "an attribute")
    if token == "!":
        negated = _operand(tokens, depth + 1)
        return lambda one: not negated(one)
    if token == "(":
        inner = _chain(tokens, depth + 1)
        _take(tokens, r"\)", ")")
        return inner
    sign = _take(tokens, "[=<>]|! *=|@ *>", "=, !=, <, > or @>").replace(" ", "")
    if sign in ("<", ">"):
        return _comparison(token.strip('"'), sign, _take(tokens, _DECIMAL, "a number"))
    return _comparison(token.strip('"'), sign, _take(tokens, f"{_WORD}|{_DECIMAL}", "a value"))


def _comparison(name: str, sign: str, literal: str) -> Predicate:
    def holds_for(value: str) -> bool:
        if re.fullmatch(_DECIMAL, literal):
            # As C++ reads a stream: against a whole number, 2.7 is 2.
            found = re.match(_DECIMAL if "." in literal else _INTEGER, value.strip())
            return bool(found and _COMPARISONS[sign](float(found[0]), float(literal)))
        pattern = literal.strip('"').replace("[^", "[!")
        return bool(pattern) and fnmatch.fnmatchcase(value, pattern) != (sign == "!=")

    def test(one: XmlObject) -> bool:
        if name == "CURRENT_VMS" and isinstance(one, Host):
            is_there = literal in map(str, one.vm_ids)
            return holds_for(literal if is_there else "-1")
        values = one.values(name)
        return any(map(holds_for, values if sign == "@>" else values[:1]))

    return test


def _take(tokens: deque[str], pattern: str, wanted: str) -> str:
    if not (tokens and re.fullmatch(pattern, tokens[0])):
        raise _unexpected(tokens[0] if tokens else None, wanted)
    return tokens.popleft()


def _unexpected(token: str | None, wanted: str) -> Unplaceable:
    where = f"in place of {token[:40]!r}" if token else "at its end"
    return Unplaceable(f"needs {wanted} {where}")
