"""A deleted host's row is used again. What follows the fleet must agree with a fresh reading."""

import contextlib
import random

import pytest

from scheduler import errors
from tests.support.leases import Clocked
from tests.support.shapes import ask, host
from tests.support.trees import pool

NAMES = "abcde"


def view_of(client, draw):
    """What it shows, and whether it has room for leases that it is given no time to keep."""
    seen = [client.list_claims(), client.summarize_fleet(), client.map_fleet()]
    seen += [client.status()["hosts"], client.list_aggregates(), client.list_topology()]
    seen.append(sorted(one["host"] for one in client.explain(ask(gpus=1))["ranked"]))
    for count, start in draw:
        try:
            request = ask(gpus=1, count=count, group={"name": "g", "policy": "anti-affinity"})
            client.end_lease(client.create_lease(request, start, 60)["id"])
        except errors.NoValidHost as refusal:
            seen.append((count, start, refusal.earliest_start, "never" in str(refusal)))
    return seen


@pytest.mark.parametrize("seed", range(4))
def test_a_worker_that_saw_every_change_agrees_with_a_new_one(sqlite_ledger, seed):
    draw, clock = random.Random(seed), [1_900_000_000]
    options = {"claim_timeout": 10**6}
    with Clocked(sqlite_ledger, clock, **options) as old:
        for step in range(40):
            name, specs = draw.choice(NAMES), draw.choice([{}, {"resources:IPV4_ADDRESS": 1}])
            group = draw.choice([None, {"name": "g", "policy": "anti-affinity"}])
            request, rack = ask(gpus=1, specs=specs, group=group), {"rack": draw.choice("xy")}
            booked = [lease["id"] for lease in old.list_leases() if not lease["private"]]
            actions = [
                (old.apply, {"hosts": [host(name, gpus=2, topology=rack)]}),
                (old.apply, {"hosts": [host(draw.choice(NAMES), gpus=1)]}),
                (old.apply, {"hosts": [pool("net", "default", IPV4_ADDRESS=3)]}),
                (old.delete_host, draw.choice([name, "net"]), True),
                (old.select_destinations, request),
                (old.create_lease, request, draw.choice(["now", "+100"]), 200),
                (old.select_destinations, {"lease": [*booked, "x"][0]}),
                (old.allocate_hosts, f"own{step}", "ml", 1),
            ]
            for action, *arguments in draw.choices(actions, k=2):
                with contextlib.suppress(errors.NoValidHost, errors.NotFound, errors.Conflict):
                    action(*arguments)
            clock[0] += draw.choice([0, 70])
            trials = [(draw.randint(1, 4), draw.choice(["now", "+150"])) for _ in range(2)]
            seen = view_of(old, trials)
            with Clocked(sqlite_ledger, clock, **options) as new:
                assert view_of(new, trials) == seen
