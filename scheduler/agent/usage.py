"""Adds to a tree the use of its instances, and of the processes that belong to none."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from scheduler.agent.fragment import Instances, Steps
from scheduler.agent.tree import Tree
from scheduler.model.amounts import MEMORY_MB, ONE, thousandths

#: Thousandths of a class, by provider.
_Amounts = Counter[Steps]


def charge(tree: Tree, host: str, instances: Instances) -> None:
    """An instance counts in full, however little of its allocation it has touched."""
    allocated: dict[str, _Amounts] = defaultdict(Counter)
    holders: dict[Steps, set[str]] = defaultdict(set)
    loose: Counter[str] = Counter()
    for uuid, steps, resource_class, amount in _located(tree, host, instances):
        if steps is None:
            loose[resource_class] += amount
        else:
            allocated[resource_class][steps] += amount
            holders[steps].add(uuid)
    for resource_class, amount in loose.items():
        _scatter(tree, resource_class, amount, allocated[resource_class])
    _discount_stray_pages(tree, allocated[MEMORY_MB])
    for steps, branch in tree.branches.items():
        has_stranger = not all(
            any(_is_of(cgroup, uuid) for uuid in holders[steps]) for cgroup in branch.cgroups
        )
        for resource_class, stock in branch.inventory.items():
            branch.use(resource_class, allocated[resource_class][steps])
            if has_stranger:
                branch.use(resource_class, stock.total * ONE)


def spread(amount: int, weights: Sequence[int]) -> list[int]:
    """Whole parts of `amount`, in proportion. The first get what rounding leaves over."""
    weights = weights if any(weights) else [1] * len(weights)
    parts, left = [], sum(weights)
    for weight in weights:
        parts.append(-(-amount * weight // left) if weight else 0)
        amount, left = amount - parts[-1], left - weight
    return parts


def _located(
    tree: Tree, host: str, instances: Instances
) -> Iterator[tuple[str, Steps | None, str, int]]:
    """Each amount with its instance and provider, which is None if it may be any on the host."""
    for uuid, allocations in instances.items():
        for path, amounts in allocations.items():
            top, *below = path.split("/")
            if top != host:
                continue  # a shared pool
            for resource_class, amount in amounts.items():
                places = [steps for steps, _ in tree.holding(resource_class)]
                # A device is the same one under another NUMA node, or under none.
                moved = [steps for steps in places if steps[-1:] == tuple(below[-1:])]
                if found := [tuple(below)] if tuple(below) in places else moved:
                    yield uuid, found[0], resource_class, thousandths(amount)
                elif () in places or (places and not below):
                    yield uuid, None, resource_class, thousandths(amount)


def _scatter(tree: Tree, resource_class: str, amount: int, allocated: _Amounts) -> None:
    """Put an amount that names no provider where there is room, so that all of it counts."""
    rooms = {}
    for steps, branch in tree.holding(resource_class):
        stock = branch.inventory[resource_class]
        room = (stock.total - stock.reserved) * stock.allocation_ratio - allocated[steps] / ONE
        rooms[steps] = 0 if branch.fault else max(0, int(room))
    for steps, part in zip(rooms, spread(-(-amount // ONE), list(rooms.values())), strict=True):
        taken = min(amount, part * ONE)
        allocated[steps] += taken
        amount -= taken


def _discount_stray_pages(tree: Tree, allocated: _Amounts) -> None:
    """The kernel may put an instance's pages on another node than the one it is charged to."""
    nodes = dict(tree.holding(MEMORY_MB))
    beyond = [branch.used.get(MEMORY_MB, 0) - allocated[steps] for steps, branch in nodes.items()]
    parts = spread(-(-max(0, sum(beyond)) // ONE), [max(0, amount) for amount in beyond])
    for (steps, branch), part in zip(nodes.items(), parts, strict=True):
        branch.used[MEMORY_MB] = allocated[steps] + part * ONE


def _is_of(cgroup: str, uuid: str) -> bool:
    """Whether a step of the path ends in the id, as systemd, Docker or Kubernetes write it."""
    path, name = (re.sub(r"_|\\x2d", "-", text) for text in (cgroup, uuid))
    return bool(re.search(rf"([/.@-]|pod){re.escape(name)}(\.(scope|service|slice))?(/|$)", path))
