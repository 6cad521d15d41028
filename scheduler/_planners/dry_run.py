"""Tries requests on an overlay of the state, so that nothing is claimed."""

import copy
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import NoReturn

from scheduler._engine.choosing.placer import plan
from scheduler._engine.choosing.search import Placement
from scheduler._leases.instances import enclosed
from scheduler._model.claim import Claim
from scheduler._model.policy import Policy
from scheduler._model.records import HostRecord
from scheduler._model.request import Request, new_id
from scheduler._planners.moves import leaving
from scheduler._planners.router import Refused, ResolvedRequest, Router, Step, Task
from scheduler._state.proposal import Proposal
from scheduler._state.stack_loader import Stacks
from scheduler._state.state import State
from scheduler.errors import NoValidHost

#: An aggregate, and the hosts that it gave.
Placed = tuple[str, list[Placement]]


def supposing(state: State, policy: Policy, records: Iterable[HostRecord] = ()) -> State:
    """An overlay with this policy and these hosts, which plans for every aggregate."""
    other = state.overlay()
    other.stacks, other.aggregates = Stacks(state.settings.plugin_modules), frozenset()
    other.table.unheard, other.table.mixes = set(), copy.deepcopy(state.table.mixes)
    other.table.set_policy(policy)
    for record in records:
        other.table.describe(record)
    return other


class DryRun:
    def __init__(self, state: State, without: Collection[Claim] = ()) -> None:
        self.state = state = state.overlay()
        state.table = state.table.without(without)
        state.leases = state.leases.overlay(state.table)

    def place(self, request: Request, seed: str, source: Claim | None = None) -> Placed:
        """What a request, or a move from `source`, would get."""
        return Router(lambda: _Trial(request, seed, source)).plan(self.state).result

    def keep(self, placements: Iterable[Placement]) -> list[Claim]:
        """Let later requests find this room taken, until the claims are dropped."""
        trials = (enclosed(self.state.leases, one.trial(), one.instance) for one in placements)
        claims = [replace(trial, id=new_id(), state="active") for trial in trials]
        self.state.table.change_claims(put=claims)
        self.state.leases.note_claims(put=claims)
        return claims


@dataclass
class _Trial(Task[Placed]):
    request: Request
    seed: str
    source: Claim | None

    def attempt(self, state: State, step: Step) -> Proposal[Placed] | Refused:
        search, instances = step.search(state)
        own = [self.source] if self.source else []
        instances = [leaving(one, own[0]) for one in instances] if own else instances
        planned = plan(replace(search, seed=self.seed), instances, 0, own)
        if planned.refusal:
            return {"aggregate": step.aggregate, "refusal": planned.refusal.text, "funnel": []}
        return Proposal((step.aggregate, planned.placements))

    def refuse(self, state: State, resolved: ResolvedRequest, tried: list[Refused]) -> NoReturn:
        raise NoValidHost(resolved.route.refusal(tried))
