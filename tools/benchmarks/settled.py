"""A fleet that has long been in use, and its ledger, built far faster than calls could build it."""

import contextlib
import uuid
from collections.abc import Iterator
from dataclasses import replace
from random import Random

from scheduler import Client, _config
from scheduler._engine.fleet.accounting import with_broadcast
from scheduler._ledger.ledger import Ledger
from scheduler._model.claim import Claim
from scheduler._model.contact import Contact
from scheduler._model.records import Changes, HostRecord
from scheduler._model.report import Report
from tools.benchmarks.bench import Bench
from tools.benchmarks.fleet import Fleet, charged
from tools.benchmarks.local import NOVA_STACK, declare
from tools.benchmarks.shapes import Json, Shape

_MODELS = 100
_HOSTS_IN_A_REVISION = 500


class SettledFleet(Fleet):
    """Each host runs instances, and lists them. Their claims are copies of real ones."""

    def __init__(
        self, bench: Bench, shape: Shape, count: int, requests: Iterator[Json], instances: int
    ) -> None:
        super().__init__(shape, count)
        self.ledger = bench.new_ledger()
        models = Fleet(shape, bench.scaled(_MODELS, least=10))
        self._models = _real_claims(bench.new_ledger(), models, requests, instances)
        self.claim_ids: list[str] = []
        self._write_ledger()

    def entry(self, name: str) -> Json:
        running = {key: (claim, some) for key, claim, some in self._instances(name)}
        allocations = [_moved(some, claim.host, name) for claim, some in running.values()]
        return charged(super().entry(name), allocations) | {"instances": list(running)}

    def _instances(self, name: str) -> Iterator[tuple[str, Claim, Json]]:
        chance = Random(f"instances {name}")
        for claim, allocations in chance.choice(self._models):
            yield str(uuid.UUID(int=chance.getrandbits(128))), claim, allocations

    def _claims(self, name: str) -> list[Claim]:
        return [
            replace(
                claim,
                id=str(uuid.uuid4()),
                instance_uuid=key,
                host=name,
                allocations=_moved(claim.allocations, claim.host, name),
                origin=claim.origin.replace(claim.instance_uuid, key),
            )
            for key, claim, _ in self._instances(name)
        ]

    def _write_ledger(self) -> None:
        with Client(connection=self.ledger) as client:
            client.apply({"stacks": {"default": NOVA_STACK}})
        with contextlib.closing(Ledger(self.ledger)) as ledger:
            for start in range(0, len(self.names), _HOSTS_IN_A_REVISION):
                self._write_hosts(ledger, self.names[start : start + _HOSTS_IN_A_REVISION])

    def _write_hosts(self, ledger: Ledger, names: list[str]) -> None:
        with ledger.session(locked=True) as session:
            changes, contacts, now = Changes(session.revision + 1), [], ledger.clock()
            for name in names:
                report = Report.model_validate(self.report(name, False))
                claims = self._claims(name)
                record = with_broadcast(HostRecord(name), report, claims, countable={}, revision=0)
                changes.hosts.append(record)
                changes.claimed += claims
                contacts.append(Contact(name).after(report, now, direct=False))
            session.write(changes, now, _config.settings(_config.load(())))
            session.save_contacts(contacts)
            session.commit()
        self.claim_ids += [claim.id for claim in changes.claimed]


def _real_claims(
    url: str, models: Fleet, requests: Iterator[Json], instances: int
) -> list[list[tuple[Claim, Json]]]:
    """For each host that can take them, its active claims with their allocations as answered."""
    answered = {}
    with Client(connection=url) as client:
        declare(client, models)
        for entry in client.explain(next(requests))["ranked"]:
            for _ in range(instances):
                # Forced, it has no alternates, so its origin is a little shorter than most.
                request = next(requests) | {"force_hosts": [entry["host"]]}
                (one,) = client.select_destinations(request)["selections"]
                client.confirm(one["instance_uuid"])
                answered[one["claim_id"]] = one["allocations"]
    with contextlib.closing(Ledger(url)) as ledger, ledger.session() as session:
        claims = [claim for changes in session.since(None) for claim in changes.claimed]
    by_host: dict[str, list[tuple[Claim, Json]]] = {}
    for claim in claims:
        by_host.setdefault(claim.host, []).append((claim, answered[claim.id]))
    return list(by_host.values())


def _moved(allocations: Json, old: str, new: str) -> Json:
    return {new + path.removeprefix(old): amounts for path, amounts in allocations.items()}
