"""A query, and the reading of Placement's query string with this scheduler's additions.

What cannot be read is a ValueError.
"""

import functools
import operator
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import NamedTuple
from urllib.parse import unquote

from scheduler._model.amounts import Amounts, class_name, thousandths, whole_or_share
from scheduler._model.input.parsing import at_field, suggest

MAX_PARAMETERS = 1000
SUFFIX = "[A-Za-z0-9_-]{0,64}"
#: The parameters that take no suffix, and that a flavor may have as extra specs.
OF_THE_WHOLE = ("group_policy", "same_subtree", "group_resources", "can_split", "root_required")
_OF_A_GROUP = ("resources", "required", "member_of", "in_tree")
_GROUP_PARAMETER = re.compile(f"({'|'.join(_OF_A_GROUP)})(.*)", re.DOTALL)
_SUFFIX = re.compile(SUFFIX)
_AMOUNT = re.compile(r"[0-9]{1,20}(\.[0-9]*)?|\.[0-9]+")
_WITH_A_COLON = re.compile("^(same_subtree|can_split):(?!.*=)")
#: Each parameter's values, in the order given.
Parameters = dict[str, list[str]]


class TraitExpression(NamedTuple):
    """A condition on a set of traits, or of aggregates."""

    #: One name of each of these must be there.
    wanted: tuple[frozenset[str], ...] = ()
    forbidden: frozenset[str] = frozenset()

    def __bool__(self) -> bool:
        return bool(self.wanted or self.forbidden)

    def __and__(self, other: "TraitExpression") -> "TraitExpression":
        return TraitExpression(self.wanted + other.wanted, self.forbidden | other.forbidden)

    def hold_for(self, names: Set[str]) -> bool:
        return self.forbidden.isdisjoint(names) and not any(map(names.isdisjoint, self.wanted))

    def check(self, field: str) -> None:
        for alternatives in self.wanted:
            if alternatives <= self.forbidden:
                names = " or ".join(sorted(alternatives))
                raise ValueError(f"{field}: {names} is both required and forbidden")


ANY = TraitExpression()


class RequestGroup(NamedTuple):
    amounts: Amounts
    traits: TraitExpression = ANY
    member_of: TraitExpression = ANY
    #: A host or a pool, by name.
    in_tree: str | None = None


class SameSubtree(NamedTuple):
    inside: tuple[str, ...]
    outside: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Query:
    #: By suffix, which is empty for the unsuffixed group.
    groups: dict[str, RequestGroup]
    same_subtree: tuple[SameSubtree, ...] = ()
    can_split: tuple[frozenset[str], ...] = ()
    isolate: bool = False
    root_required: TraitExpression = ANY
    limit: int | None = None

    def __post_init__(self) -> None:
        self.root_required.check("root_required")
        tied = {name for rule in self.same_subtree for name in rule.inside + rule.outside}
        for suffix, group in self.groups.items():
            group.traits.check(f"required{suffix}")
            group.member_of.check(f"member_of{suffix}")
            if not group.amounts and not suffix:
                raise ValueError("required, member_of and in_tree need resources beside them")
            if not group.amounts and suffix not in tied:
                raise ValueError(f"group {suffix} has no resources, so a same_subtree must name it")

    def totals(self) -> Amounts:
        totals: Amounts = {}
        for group in self.groups.values():
            for name, amount in group.amounts.items():
                totals[name] = totals.get(name, 0) + amount
        return totals


@functools.lru_cache(maxsize=16)
def parse_query(text: str) -> Query:
    pairs = []
    for part in filter(str.strip, text.strip().removeprefix("?").split("&")):
        key, equals, value = _WITH_A_COLON.sub(r"\1=", part.strip()).partition("=")
        if not equals:
            raise ValueError(f"{part[:80]!r} is not written as NAME=VALUE")
        pairs.append((unquote(key).strip(), unquote(value)))
    query = query_of(pairs)
    if not query.totals():
        raise ValueError("asks for no resources")
    return query


def query_of(pairs: Sequence[tuple[str, str]], resources: Mapping[str, Amounts] = {}) -> Query:
    """`resources` has, by suffix, the amounts that are read already."""
    if len(pairs) + len(resources) > MAX_PARAMETERS:
        raise ValueError(f"has more than {MAX_PARAMETERS} parameters")
    whole: Parameters = defaultdict(list)
    by_suffix: dict[str, Parameters] = {suffix: {} for suffix in resources}
    for key, value in pairs:
        if key in (*OF_THE_WHOLE, "limit"):
            whole[key].append(value)
        elif not (found := _GROUP_PARAMETER.fullmatch(key)):
            known = (*OF_THE_WHOLE, *_OF_A_GROUP, "limit")
            raise ValueError(f"no parameter is named {key[:80]!r}{suggest(key, known)}")
        elif not _SUFFIX.fullmatch(found[2]):
            raise ValueError(f"{key[:80]!r}: a suffix is up to 64 of A-Z, a-z, 0-9, _ and -")
        else:
            by_suffix.setdefault(found[2], {}).setdefault(found[1], []).append(value)
    groups = {key: _group(key, given, resources.get(key, {})) for key, given in by_suffix.items()}
    return _with_rules(groups, whole) if whole else Query(groups)


def _with_rules(groups: dict[str, RequestGroup], whole: Parameters) -> Query:
    with at_field("same_subtree"):
        subtrees = [_subtree(_names(text), groups) for text in whole["same_subtree"]]
    with at_field("group_resources"):
        subtrees += [_subtree(_names(text, "[:,]"), groups) for text in whole["group_resources"]]
    with at_field("can_split"):
        splits = [frozenset(_suffix(n, groups) for n in _names(t)) for t in whole["can_split"]]
    with at_field("group_policy"):
        policy = _once(list(dict.fromkeys(map(str.strip, whole["group_policy"]))))
        if policy not in (None, "none", "isolate"):
            raise ValueError(f"must be none or isolate, not {policy!r}")
    with at_field("root_required"):
        if (_once(whole["root_required"]) or "").startswith("in:"):
            raise ValueError("cannot list alternatives with in:")
        root_required = _all(map(_traits, whole["root_required"]))
    with at_field("limit"):
        limit = _once(whole["limit"])
        if limit is not None and not re.fullmatch("[1-9][0-9]{0,8}", limit):
            raise ValueError(f"must be a whole number above 0, not {limit!r}")
    return Query(
        groups,
        tuple(dict.fromkeys(subtrees)),
        tuple(splits),
        policy == "isolate",
        root_required,
        int(limit) if limit else None,
    )


def amount_of(text: str) -> int:
    if not _AMOUNT.fullmatch(text.strip()):
        raise ValueError(f"must be a whole number or a share below 1, not {text[:80]!r}")
    return thousandths(whole_or_share(float(text)))


def _traits(text: str) -> TraitExpression:
    """From `A,!B` or `in:A,B`."""
    if text.strip().startswith("in:"):
        return TraitExpression((_alternatives(text),))
    wanted, forbidden = _by_sign(_names(text))
    if odd := [name for name in wanted + forbidden if name.startswith("in:")]:
        raise ValueError(f"in: must start the whole value, unlike {odd[0]!r}")
    return TraitExpression(tuple(frozenset([name]) for name in wanted), frozenset(forbidden))


def _group(suffix: str, given: Parameters, amounts: Amounts) -> RequestGroup:
    if "resources" in given:
        with at_field(f"resources{suffix}"):
            amounts = _amounts(_once(given["resources"]) or "")
    if given.keys() <= {"resources"}:
        return RequestGroup(amounts)
    with at_field(f"required{suffix}"):
        required = _all(map(_traits, given.get("required", ())))
    with at_field(f"member_of{suffix}"):
        member_of = _all(map(_aggregates, given.get("member_of", ())))
    with at_field(f"in_tree{suffix}"):
        if (path := _once(given.get("in_tree", []))) is not None and not path.partition("/")[0]:
            raise ValueError("must name a provider")
    return RequestGroup(amounts, required, member_of, path and path.partition("/")[0])


def _amounts(text: str) -> Amounts:
    amounts: Amounts = {}
    for entry in _names(text):
        name, colon, amount = (part.strip() for part in entry.partition(":"))
        if not colon:
            raise ValueError(f"must be written as CLASS:AMOUNT, unlike {entry[:80]!r}")
        if class_name(name) in amounts:
            raise ValueError(f"{name} is given twice")
        with at_field(name):
            amounts[name] = amount_of(amount)
            if not amounts[name]:
                raise ValueError("must be above 0")
    return amounts


def _aggregates(text: str) -> TraitExpression:
    """From `a`, `in:a,b`, `!a` or `!in:a,b`."""
    listed = text.strip().removeprefix("!")
    names = _alternatives(listed)
    if len(names) > 1 and not listed.startswith("in:"):
        raise ValueError(f"several aggregates are written as in:{listed}")
    return TraitExpression((names,)) if listed == text.strip() else TraitExpression(forbidden=names)


def _alternatives(text: str) -> frozenset[str]:
    names, negated = _by_sign(_names(text.strip().removeprefix("in:")))
    if negated:
        raise ValueError(f"!{negated[0]} cannot stand in a list of alternatives")
    return frozenset(names)


def _subtree(names: list[str], groups: Collection[str]) -> SameSubtree:
    inside, outside = ({_suffix(name, groups) for name in some} for some in _by_sign(names))
    if not inside:
        raise ValueError("needs a group without !, for the others to stay out of its subtree")
    if both := inside & outside:
        raise ValueError(f"group {min(both)} is both inside and outside")
    return SameSubtree(tuple(sorted(inside)), tuple(sorted(outside)))


def _suffix(name: str, groups: Collection[str]) -> str:
    for suffix in (name, f"_{name}"):
        if suffix in groups:
            return suffix
    raise ValueError(f"no group is named {name[:80]!r}{suggest(name, groups)}")


def _names(text: str, separator: str = ",") -> list[str]:
    names = [name.strip() for name in re.split(separator, text)]
    if not all(name.lstrip("!") for name in names):
        raise ValueError(f"has an empty name, in {text[:80]!r}")
    return names


def _by_sign(names: list[str]) -> tuple[list[str], list[str]]:
    negated = [name[1:].strip() for name in names if name.startswith("!")]
    return [name for name in names if not name.startswith("!")], negated


def _once(values: list[str]) -> str | None:
    if len(values) > 1:
        raise ValueError("is given more than once")
    return values[0].strip() if values else None


def _all(conditions: Iterable[TraitExpression]) -> TraitExpression:
    return functools.reduce(operator.and_, conditions, ANY)
