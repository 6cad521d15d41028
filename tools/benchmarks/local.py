"""Our side of the in-process rows: the real service on SQLite, with reports arriving."""

from collections import defaultdict
from collections.abc import Collection

from scheduler import Client, errors
from tools.benchmarks.bench import Bench, CheckFailed, Stopwatch, check
from tools.benchmarks.fleet import Fleet, charged
from tools.benchmarks.remote import Remote
from tools.benchmarks.shapes import Json

#: No instance is started and few hosts report, so neither timer may run out during a section.
PATIENT = {"host_timeout": 3600, "claim_timeout": 3600}
#: What Nova is timed with. Its other two filters, on services and on groups, are built in.
NOVA_STACK = {
    "filters": [
        "ComputeCapabilitiesFilter",
        "ImagePropertiesFilter",
        "SameHostFilter",
        "DifferentHostFilter",
        "AggregateInstanceExtraSpecsFilter",
    ],
    "weighers": {"RAMWeigher": 1.0, "CPUWeigher": 1.0},
}
REPORTS_BEFORE_A_CALL = 3

_HOSTS_IN_A_FILE = 2000


def declare(client: Client, fleet: Fleet, stack: Json | None = None) -> None:
    if stack:
        client.apply({"stacks": {"default": stack}})
    for start in range(0, len(fleet.names), _HOSTS_IN_A_FILE):
        client.apply({"hosts": [fleet.entry(n) for n in fleet.names[start:][:_HOSTS_IN_A_FILE]]})


def check_ledger(ledger: str, claim_ids: Collection[str]) -> None:
    """A newcomer finds exactly these claims there."""
    with Client(connection=ledger, **PATIENT) as newcomer:
        held = {claim["claim_id"] for claim in newcomer.list_claims()}
    check(
        held == set(claim_ids),
        f"{len(claim_ids):,} claims were answered, and the ledger's {len(held):,} are not those",
    )


class Local:
    def __init__(self, bench: Bench, fleet: Fleet, stack: Json | None = None, **options: int):
        self.fleet, self.ledger = fleet, bench.new_ledger()
        self.client = bench.enter_context(Client(connection=self.ledger, **PATIENT, **options))
        declare(self.client, fleet, stack)
        #: Each host's allocations, by claim.
        self._held: dict[str, Json] = defaultdict(dict)
        self._changed = set(fleet.names)

    def hear_reports(self) -> None:
        for report in self.fleet.news(REPORTS_BEFORE_A_CALL):
            self.client.update_capabilities(report)
            self._changed.add(report["name"])

    def select(self, watch: Stopwatch, request: Json) -> list[Json]:
        """Reports come first, outside the time, as they do for the peers."""
        self.hear_reports()
        selections = watch(self.client.select_destinations, request)["selections"]
        for one in selections:
            self._held[one["host"]][one["claim_id"]] = one["allocations"]
            self._changed.add(one["host"])
        return selections

    def be_refused(self, watch: Stopwatch, request: Json) -> None:
        try:
            self.select(watch, request)
        except errors.NoValidHost:
            return
        raise CheckFailed(f"this should have been refused: {request}")

    def release(self, selections: list[Json]) -> None:
        for one in selections:
            self.client.release(one["instance_uuid"])
            del self._held[one["host"]][one["claim_id"]]
            self._changed.add(one["host"])

    def view(self, name: str, without: Collection[Json] = ()) -> Json:
        """A host for a peer, with our claims among its use, less those of some selections."""
        left_out = {one["claim_id"] for one in without}
        held = (some for key, some in self._held[name].items() if key not in left_out)
        return charged(self.fleet.entry(name), held)

    def share(self, *peers: Remote, without: Collection[Json] = ()) -> None:
        """Have peers see the fleet as it is, or as the call for some selections did."""
        changed, self._changed = self._changed, {one["host"] for one in without}
        views = [self.view(name, without) for name in self.fleet.names if name in changed]
        for peer in peers:
            peer.update(views)

    def audit(self) -> None:
        check_ledger(self.ledger, [key for claims in self._held.values() for key in claims])
