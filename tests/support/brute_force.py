"""The query language by trying everything, and small random cases for it. It shares no code."""

import itertools
import math
import operator
from collections import Counter
from dataclasses import dataclass, field
from fractions import Fraction

from tests.support.trees import node, pool

CLASSES = ("VCPU", "PGPU", "DISK_GB")
TRAITS = ("CUSTOM_A", "CUSTOM_B")
HALF = Fraction(1, 2)


@dataclass
class Case:
    #: One host, and then its pools.
    roots: list
    #: By suffix: amounts, and traits such as "!CUSTOM_A".
    groups: dict
    subtrees: list = field(default_factory=list)
    can_split: list = field(default_factory=list)
    isolate: bool = False

    @property
    def query(self):
        parts = [f"group_policy={'isolate' if self.isolate else 'none'}"]
        for suffix, (amounts, traits) in self.groups.items():
            resources = ",".join(f"{name}:{float(n):g}" for name, n in amounts.items())
            parts += [f"resources{suffix}={resources}"] * bool(amounts)
            parts += [f"required{suffix}={','.join(traits)}"] * bool(traits)
        for inside, outside in self.subtrees:
            parts.append("same_subtree=" + ",".join([*inside, *(f"!{name}" for name in outside)]))
        return "&".join(parts + [f"can_split={','.join(self.can_split)}"] * bool(self.can_split))


def random_case(chance):
    def inventory():
        rules = [{"step_size": 2}, {"min_unit": 2}, {"max_unit": 2}, {"step_size": 0.5}]
        names = chance.sample(CLASSES, chance.choice([0, 1, 1, 2, 2]))
        return {
            name: {"total": chance.randint(1, 5), **chance.choice([{}] * 7 + rules)}
            for name in names
        }

    def traits():
        return [trait for trait in TRAITS if chance.random() < 0.35]

    def tree(name, widths):
        children = []
        for n in range(chance.randint(*widths[0]) if widths else 0):
            is_twin = children and chance.random() < 0.5
            children.append((children[-1] if is_twin else tree("", widths[1:])) | {"name": f"p{n}"})
        return node(name, *children, traits=traits(), **inventory())

    def group(may_be_empty):
        offered = sorted({name for _, p in _walk(roots[0], "") for name in p["inventory"]})
        size = chance.choice([0] * may_be_empty + [1] * 6 + [2] * 2)
        names = chance.sample(offered if len(offered) >= size else CLASSES, size)
        amounts = {name: chance.choice([HALF, *[1, 2] * 7, 3, 3]) for name in names}
        wanted = [chance.choice(["", "", "!"]) + t for t in TRAITS if chance.random() < 0.08]
        return amounts, wanted or ([] if amounts else [chance.choice(["", "!"]) + TRAITS[0]])

    roots = [tree("h", chance.choice([[(1, 4)], [(2, 2), (0, 2)], [(1, 2), (1, 2)]]))]
    roots += [pool("pool", "default", traits=traits(), **inventory())] * (chance.random() < 0.25)
    suffixes = ["_a", "_b", "_c"][: chance.randint(1, 3)]
    case = Case(roots, {s: group(may_be_empty=s != "_a") for s in suffixes})
    case.isolate = chance.random() < 0.3
    if chance.random() < 0.25:
        case.groups[""] = group(may_be_empty=False)
    for _ in range(chance.choice([0, 1, 1, 1, 2])):
        inside = chance.sample(suffixes, chance.randint(1, len(suffixes)))
        case.subtrees.append(
            (inside, [s for s in suffixes if s not in inside and chance.random() < 0.5])
        )
    tied = {suffix for rule in case.subtrees for some in rule for suffix in some}
    if loose := [s for s in suffixes if not case.groups[s][0] and s not in tied]:
        case.subtrees.append((["_a", *loose], []))
    case.can_split = [suffix for suffix in suffixes if chance.random() < 0.5]
    return case


def every_candidate(case):
    """Each as a set of (path, class, amount)."""
    providers = dict(pair for root in case.roots for pair in _walk(root, ""))
    slices = _slices(case)
    ways = [
        [
            parts
            for parts in itertools.product(_ways(case, suffix, count, providers), repeat=count)
            if all(_cuts(providers[path], name, n) for (path, name), n in _sum(parts).items())
        ]
        for suffix, count in slices.items()
    ]
    found = set()
    for choice in itertools.product(*ways):
        served = dict(zip(slices, choice, strict=True))
        total = _sum(part for parts in choice for part in parts)
        if _has_room(providers, total) and _keeps_the_rules(case, served):
            found.add(frozenset((path, name, n) for (path, name), n in total.items()))
    return found


def most_copies(case, candidates, limit):
    """How many instances fit at once, up to `limit`."""
    providers = dict(pair for root in case.roots for pair in _walk(root, ""))
    totals = {frozenset()}
    for copies in range(limit):
        sums = (
            Counter(dict(total)) + Counter({(path, name): n for path, name, n in candidate})
            for total in totals
            for candidate in candidates
        )
        totals = {frozenset(s.items()) for s in sums if _has_room(providers, s, one_instance=False)}
        if not totals:
            return copies
    return limit


def most_dealt(rooms, cells, limit):
    """How many times the cells can go to different rooms, up to `limit`. Both are amounts."""
    states = {tuple(rooms)}
    for copies in range(limit):
        dealt = (
            [tuple(map(operator.sub, room, cell)) for room, cell in zip(state, order, strict=True)]
            for state in states
            for order in set(
                itertools.permutations(cells + [(0, 0, 0)] * (len(rooms) - len(cells)))
            )
        )
        states = {tuple(sorted(left)) for left in dealt if min(map(min, left)) >= 0}
        if not states:
            return copies
    return limit


def _walk(provider, above):
    yield above + provider["name"], provider
    for child in provider["children"]:
        yield from _walk(child, f"{above}{provider['name']}/")


def _proportional(case):
    return [set(inside) for inside, _ in case.subtrees if set(inside) <= set(case.can_split)]


def _slices(case):
    slices = {}
    for suffix in case.groups:
        bound = set()
        for rule in _proportional(case) * len(case.subtrees):
            bound |= rule if rule & {suffix, *bound} else set()
        amounts = [n for name in bound for n in case.groups[name][0].values()]
        slices[suffix] = 1 if HALF in amounts or not amounts else math.gcd(*amounts)
    return slices


def _ways(case, suffix, slices, providers):
    """How one slice of a group can be served: the providers, and the amounts."""
    amounts, traits = case.groups[suffix]
    of_each_class = []
    for name, whole in amounts.items():
        amount, paths = (
            Fraction(whole, slices),
            [p for p in providers if name in providers[p]["inventory"]],
        )
        if suffix in case.can_split and amount >= 1:
            splits = itertools.combinations_with_replacement(paths, int(amount))
            of_each_class.append([Counter((path, name) for path in split) for split in splits])
        else:
            of_each_class.append([Counter({(path, name): amount}) for path in paths])
    takings = [sum(choice, Counter()) for choice in itertools.product(*of_each_class)]
    ways = [({path for path, _ in taking}, taking) for taking in takings]
    for paths, taking in ways if amounts else [({path}, Counter()) for path in providers]:
        has = {trait for path in paths for trait in providers[path]["traits"]}
        suits = all(t[1:] not in has if t[0] == "!" else t in has for t in traits)
        if suits and (len(paths) == 1 or not suffix or suffix in case.can_split):
            yield paths, taking


def _sum(parts):
    return sum((taking for _, taking in parts), Counter())


def _cuts(provider, name, amount):
    rules = provider["inventory"][name]
    return amount >= rules.get("min_unit", 0) and amount % rules.get("step_size", 1) == 0


def _has_room(providers, total, one_instance=True):
    for (path, name), amount in total.items():
        rules = providers[path]["inventory"][name]
        if amount > rules["total"] or (one_instance and amount > rules.get("max_unit", amount)):
            return False
    return True


def _keeps_the_rules(case, served):
    def paths(parts):
        return {path for some, _ in parts for path in some}

    suffixed = [paths(parts) for suffix, parts in served.items() if suffix]
    if case.isolate and any(a & b for a, b in itertools.combinations(suffixed, 2)):
        return False
    for inside, outside in case.subtrees:
        kept_out = paths(part for suffix in outside for part in served[suffix])
        by_slice = zip(*(served[suffix] for suffix in inside), strict=True)
        at_once = [[part for suffix in inside for part in served[suffix]]]
        for together in map(paths, by_slice if set(inside) in _proportional(case) else at_once):
            top = min(together, key=len)
            under = {path for path in together | kept_out if f"{path}/".startswith(f"{top}/")}
            if not together <= under or kept_out & under:
                return False
    return True
