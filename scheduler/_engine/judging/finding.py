"""The hosts that a `HostQuery` picks."""

from collections.abc import Iterator

from scheduler._engine.fleet.columns import Mask
from scheduler._engine.fleet.host import Host
from scheduler._engine.fleet.readings import Reading
from scheduler._engine.fleet.table import HostTable
from scheduler._engine.judging.plugins import Check
from scheduler._model.host_query import HostQuery


def checks_of(table: HostTable, query: HostQuery) -> Iterator[Check]:
    for key, specs in query.capabilities.items():
        for spec in specs:
            passes = Reading(table, key.removeprefix("capabilities:")).matching(spec)
            yield Check(passes, f"without {key} {spec!r}", subject=key)
    for trait in query.traits:
        name = trait.removeprefix("!")
        having = _having(table, name)
        passes, word = (having, "without") if name == trait else (~having, "with")
        yield Check(passes, f"{word} the trait {name}", subject=name)
    for level, name in query.topology.items():
        yield Check(table.located(level, name), f"not in {level} {name!r}", subject=level)


def _having(table: HostTable, trait: str) -> Mask:
    return table.facts("traits", Host.traits).where(trait, lambda traits: trait in traits)
