"""The hosts that a `HostQuery` picks."""

from collections.abc import Iterator

from scheduler._engine.fleet.readings import Reading
from scheduler._engine.fleet.table import HostTable
from scheduler._engine.fleet.topology import names_hosts
from scheduler._engine.judging.plugins import Check
from scheduler._model.host_query import HostQuery


def checks_of(table: HostTable, query: HostQuery) -> Iterator[Check]:
    for key, specs in query.capabilities.items():
        for spec in specs:
            reading = Reading(table, key.removeprefix("capabilities:"))
            yield Check(reading.matching(spec), f"without {reading.wanted(spec)}", subject=key)
    for trait in query.traits:
        name = trait.removeprefix("!")
        having = table.with_trait(name)
        passes, word = (having, "without") if name == trait else (~having, "with")
        yield Check(passes, f"{word} the trait {name}", subject=name)
    for level, name in query.topology.items():
        place = (
            f"the {level} that is asked for" if names_hosts(table, level) else f"{level} {name!r}"
        )
        yield Check(table.located(level, name), f"not in {place}", subject=level)
