"""Adds to a tree the use of its instances, and of the processes that belong to none."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

from scheduler._model.amounts import MEMORY_MB, ONE, thousandths
from scheduler.agent._fragment import Allocations, Steps
from scheduler.agent._probes.cards import is_card
from scheduler.agent._tree import Tree

#: What each source says that each instance has, the best informed first.
Sightings = Mapping[str, Sequence[Allocations]]
#: Thousandths of a class, by provider.
_Amounts = Counter[Steps]
# Any prefix at all would let `user-1000.slice` pass for the instance 1000.
_RUNTIMES = r"(docker|libpod|crio|cri-containerd|machine)-|systemd-nspawn@|lxc\.payload\.|pod"


def add_instances(tree: Tree, host: str, instances: Sightings) -> None:
    """An instance counts in full, however little of its allocation it has touched."""
    allocated: dict[str, _Amounts] = defaultdict(Counter)
    holders: dict[Steps, set[str]] = defaultdict(set)
    for uuid, sightings in instances.items():
        located = [_located(tree, host, uuid, allocations) for allocations in sightings]
        for resource_class in {name for amounts in located for name in amounts}:
            merged = _merged([amounts[resource_class] for amounts in located])
            allocated[resource_class] += merged
            for steps in merged:
                holders[steps].add(uuid)
    for resource_class, amounts in allocated.items():
        if resource_class not in tree.root.inventory:
            _scatter(tree, resource_class, amounts.pop((), 0), amounts)
    _discount_stray_pages(tree, allocated[MEMORY_MB])
    for steps, branch in tree.branches.items():
        has_stranger = not all(
            any(_is_of(cgroup, uuid) for uuid in holders[steps]) for cgroup in branch.cgroups
        )
        for resource_class, stock in branch.inventory.items():
            # On top of the allocations, or releasing those would free what a stranger still uses.
            strange = stock.total * ONE if has_stranger else 0
            branch.use(resource_class, allocated[resource_class][steps] + strange)


def apportion(amount: int, weights: Sequence[int]) -> list[int]:
    """Whole parts of `amount`, in proportion. The first get what rounding leaves over."""
    weights = weights if any(weights) else [1] * len(weights)
    parts, left = [], sum(weights)
    for weight in weights:
        parts.append(-(-amount * weight // left) if weight else 0)
        amount, left = amount - parts[-1], left - weight
    return parts


def _located(tree: Tree, host: str, uuid: str, allocations: Allocations) -> dict[str, _Amounts]:
    """By class, on today's providers. What may be on any of them is on the host."""
    located: dict[str, _Amounts] = defaultdict(Counter)
    for path, amounts in allocations.items():
        top, *below = path.split("/")
        if top != host:
            continue  # a shared pool
        for resource_class, amount in amounts.items():
            if not amount:
                continue
            places = [steps for steps, _ in tree.holding(resource_class)]
            # A device is the same one under another NUMA node, or under none.
            moved = [steps for steps in places if steps[-1:] == tuple(below[-1:])]
            if found := [tuple(below)] if tuple(below) in places else moved:
                located[resource_class][found[0]] += thousandths(amount)
            elif card := list(_all_of_card(tree, below)):
                for steps, name, total in card:
                    located[name][steps] = total
            elif () in places or (places and not _is_device(below)):
                located[resource_class][()] += thousandths(amount)
            else:
                tree.doubts.append(
                    f"The instance {uuid} has {resource_class} on {path}: none is there"
                )
    return located


def _all_of_card(tree: Tree, path: Sequence[str]) -> Iterator[tuple[Steps, str, int]]:
    """For a path on a card that is now cut up differently, where any part may be the one meant."""
    cards = set(filter(is_card, path))
    for steps, branch in tree.branches.items():
        if cards.intersection(steps):
            for resource_class, stock in branch.inventory.items():
                yield steps, resource_class, stock.total * ONE


def _merged(sightings: Sequence[_Amounts]) -> _Amounts:
    """Each device that any names, and as much in all as the largest, where the first puts it."""
    merged: _Amounts = Counter()
    for amounts in sightings:
        merged |= Counter({steps: n for steps, n in amounts.items() if _is_device(steps)})
    for amounts in sightings:
        for steps, amount in amounts.items():
            if not _is_device(steps):
                merged[steps] += max(0, min(amount, amounts.total() - merged.total()))
    return +merged


def _is_device(steps: Sequence[str]) -> bool:
    return not all(re.fullmatch(r"numa\d+", step) for step in steps)


def _scatter(tree: Tree, resource_class: str, amount: int, allocated: _Amounts) -> None:
    """Put an amount that names no provider where there is room, so that all of it counts."""
    rooms = {}
    for steps, branch in tree.holding(resource_class):
        stock = branch.inventory[resource_class]
        room = (stock.total - stock.reserved) * stock.allocation_ratio - allocated[steps] / ONE
        rooms[steps] = 0 if branch.fault else max(0, int(room))
    parts = apportion(-(-amount // ONE), list(rooms.values()))
    for steps, part in zip(rooms, parts, strict=True):
        taken = min(amount, part * ONE)
        allocated[steps] += taken
        amount -= taken


def _discount_stray_pages(tree: Tree, allocated: _Amounts) -> None:
    """The kernel may put an instance's pages on another node than the one it is charged to."""
    nodes = dict(tree.holding(MEMORY_MB))
    beyond = [branch.used.get(MEMORY_MB, 0) - allocated[steps] for steps, branch in nodes.items()]
    parts = apportion(-(-max(0, sum(beyond)) // ONE), [max(0, amount) for amount in beyond])
    for (steps, branch), part in zip(nodes.items(), parts, strict=True):
        branch.used[MEMORY_MB] = allocated[steps] + part * ONE


def _is_of(cgroup: str, uuid: str) -> bool:
    """Whether a step of the path is the id, bare or as a known runtime writes it."""
    name, pod = re.escape(uuid), re.escape(uuid.replace("-", "_"))
    step = (
        rf"({_RUNTIMES})?{name}(\.scope|\.service)?"
        rf"|kubepods(-burstable|-besteffort)?-pod{pod}\.slice"
    )
    return any(re.fullmatch(step, part) for part in cgroup.replace(r"\x2d", "-").split("/"))
