"""Seeded walks through every call on leases, checked from the answers alone."""

import contextlib
import random
from collections import Counter
from datetime import datetime

import pytest

from scheduler import errors
from tests.support.leases import Site

CAPACITY = {"VCPU": 8, "PGPU": 1, "DISK_GB": 100}
HOSTS = [f"h{n}" for n in range(4)]
REFUSALS = errors.NoValidHost, errors.Conflict, errors.NotFound


def report(name):
    cards = [
        {"name": f"gpu{n}", "inventory": {"PGPU": {"total": 1, "step_size": 0.5}}} for n in range(2)
    ]
    return {"name": name, "inventory": {"VCPU": 8}, "children": cards}


def seconds(text, default=None):
    return datetime.fromisoformat(text).timestamp() if text else default


class Walk:
    def __init__(self, seed, has_mishaps):
        self.chance, self.has_mishaps = random.Random(seed), has_mishaps
        pool = {"name": "ceph", "inventory": {"DISK_GB": 100}, "shares_with": ["default"]}
        mode = ("off", "aggressive", "conservative")[seed % 3]
        self.site = Site(
            [*map(report, HOSTS), pool], options={"seed": seed}, backfill=mode, preemption=True
        )
        #: The start of each reservation that cannot be preempted, as it was accepted.
        self.promised = {}

    def request(self):
        pick = self.chance.choice
        specs = {"resources:PGPU": pick([0, 0.5, 1, 2])}
        flavor = {"vcpus": pick([1, 3, 8]), "root_gb": pick([0, 0, 30]), "extra_specs": specs}
        group = pick([None, None, {"name": "web", "policy": "anti-affinity"}])
        return {
            "flavor": flavor,
            "count": pick([1, 1, 2, 3]),
            "project_id": pick("ab"),
            "group": group,
        }

    def step(self):
        site, pick = self.site, self.chance.choice
        lease, claim = pick(site.list_leases() or [None]), pick(self.instances() or [None])
        minutes = f"{pick([1, 5, 20, 60])}m"
        start = pick(["now", "best-effort", "best-effort", "+2m", "+10m", "+45m"])
        actions = [
            *[
                lambda: self.note(
                    site.create_lease(self.request(), start, minutes, pick([True, False]))
                )
            ]
            * 5,
            *[lambda: self.advance(pick([1, 4, 15]))] * 3,
            lambda: self.confirm(site.select_destinations(self.request() | {"count": 1})),
            lambda: self.note(
                site.get_lease(
                    site.allocate_hosts(pick("xy"), pick("ab"), 1, start=start, duration=minutes)[
                        "lease_id"
                    ]
                )
            ),
            lambda: site.resize_private_aggregate(pick("xy"), pick([1, 2])),
        ]
        if lease:
            inside = {"lease": lease["id"], "flavor": {"vcpus": 1}}
            actions += [
                lambda: (
                    lease["private"]
                    or self.confirm(site.select_destinations({"lease": lease["id"]}))
                ),
                lambda: self.confirm(site.select_destinations(inside)),
                lambda: site.extend_lease(lease["id"], minutes),
                lambda: site.end_lease(lease["id"]),
            ]
        if claim:
            uuid = claim["instance_uuid"]
            actions += [lambda: site.release(uuid)] * 2
            actions += [
                lambda: site.begin_move(uuid) and pick([site.confirm_move, site.revert_move])(uuid)
            ]
        if self.has_mishaps:
            actions += [lambda: site.disable_host(pick(HOSTS), "repair")]
            actions += [lambda: site.enable_host(pick(HOSTS))] * 3
        with contextlib.suppress(*REFUSALS):
            pick(actions)()
        self.check()

    def note(self, lease):
        if lease["state"] == "reserved" and not lease["preemptible"]:
            self.promised.setdefault(lease["id"], lease["start"])

    def confirm(self, answer):
        for one in answer["selections"]:
            self.site.confirm(one["instance_uuid"])

    def instances(self):
        return [
            claim for claim in self.site.list_claims() if claim["state"] in ("pending", "active")
        ]

    def advance(self, minutes):
        """All times here are whole minutes, so this sees each instant at which things change."""
        for _ in range(minutes):
            self.site.advance(60)
            self.check()

    def check(self):
        while not self.has_mishaps and (late := [c for c in self.instances() if c["overstays"]]):
            self.site.release(late[0]["instance_uuid"])
        claims, now = self.site.list_claims(), self.site.now.timestamp()
        assert_within_capacity([claim for claim in claims if claim["state"] != "reserved"])
        if not self.has_mishaps:
            for moment in {seconds(c["claimed_at"]) for c in claims if c["state"] == "reserved"}:
                assert moment > now
                spans = ((c, seconds(c["claimed_at"]), seconds(c["ends_at"], 1e99)) for c in claims)
                assert_within_capacity([c for c, begins, ends in spans if begins <= moment < ends])
        for private in self.site.list_private_aggregates():
            there = private["hosts"] if private["state"] == "active" else ()
            guests = (c for c in claims if c["host"] in there and c["state"] != "reserved")
            assert all(claim["lease_id"] == private["lease_id"] for claim in guests)


def assert_within_capacity(claims):
    held, drawn, total = Counter(), Counter(), Counter()
    for claim in claims:
        lease = None if claim["overstays"] else claim["lease_id"]
        for path, amounts in claim["allocations"].items():
            for name, amount in amounts.items():
                is_hold = claim["state"] in ("reserved", "leased")
                (held if is_hold else drawn)[lease, path, name] += amount
    for (_, path, name), amount in (held | drawn).items():
        total[path, name] += amount
    assert {place: n for place, n in total.items() if n > CAPACITY[place[1]]} == {}


@pytest.mark.parametrize("has_mishaps", [False, True], ids=["punctual", "mishaps"])
@pytest.mark.parametrize("seed", range(3))
def test_nothing_is_over_capacity_and_no_reservation_is_late_without_cause(seed, has_mishaps):
    walk = Walk(seed, has_mishaps)
    for _ in range(200):
        walk.step()
    walk.advance(46)

    kept = 0
    for key, start in walk.promised.items():
        events = [e for e in walk.site.list_lease_events(lease_id=key) if e["type"] != "lease.move"]
        if any(e["type"] == "lease.start" and e["at"] == start for e in events):
            kept += 1
        elif events[0]["type"] != "lease.cancel":
            causes = {"an instance overstays in its room", "a host is disabled"}
            assert has_mishaps and events[0]["reason"] in causes, events[0]
    assert kept


@pytest.mark.parametrize("seed", range(3))
def test_the_earliest_start_is_the_first_that_is_accepted(seed):
    walk, compared = Walk(seed, has_mishaps=False), 0
    site, pick = walk.site, walk.chance.choice
    site.select_destinations({"flavor": {"vcpus": 2}, "instances": [{"uuid": "lasting"}]})
    site.confirm("lasting")

    def attempt(request, minute, minutes):
        try:
            return site.create_lease(request, f"+{minute}m", f"{minutes}m"), None
        except errors.NoValidHost as refusal:
            return None, site.minute(refusal.earliest_start)

    for _ in range(30):
        request, minute, minutes = walk.request(), pick(range(10)), pick(range(1, 9))
        lease, earliest = attempt(request, minute, minutes)
        if not lease and earliest:
            fits = (later for later in range(minute, 200) if attempt(request, later, minutes)[0])
            assert next(fits) == earliest
            compared += 1
    assert compared
