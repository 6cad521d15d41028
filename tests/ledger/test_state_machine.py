"""Three workers on one ledger, held against a model that knows only what they have answered.

Any call may have other workers' calls slipped in just before it locks the ledger, and may lose
its commit, or only the news of it.
"""

import contextlib
import itertools
from collections import Counter
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule, run_state_machine_as_test

from scheduler import errors
from scheduler._ledger.databases.database import Database
from scheduler._ledger.ledger import Ledger
from scheduler._ledger.session import Session
from scheduler._ledger.upgrade import upgrade
from tests.support.batches import in_background, queue_up
from tests.support.leases import Clocked
from tests.support.shapes import ask, governed, host

RACKS = {"a": "r1", "b": "r1", "c": "r2"}
AGGREGATES = {"left": "ab", "right": "bc"}
GPUS, TIMEOUT = 2, 60
GROUPS = {"apart": {"policy": "anti-affinity"}, "together": {"policy": "same-rack"}}

workers = st.integers(0, 2)
hosts = st.sampled_from(sorted(RACKS))
ids = st.sampled_from([f"u{number}" for number in range(6)])
sizes = st.integers(1, GPUS)
selects = st.tuples(
    st.just("select"), ids, sizes, *(st.sampled_from([*one, None]) for one in (AGGREGATES, GROUPS))
)
actions = st.one_of(
    selects,
    st.tuples(st.sampled_from(["confirm", "release"]), ids),
    st.tuples(st.just("report"), hosts, st.integers(0, 1), st.booleans()),
    st.tuples(st.just("toggle"), hosts),
    st.tuples(st.just("reserve"), st.sampled_from([30, 90])),
)
mishaps = st.sampled_from([None, None, "commit", "news"])


@dataclass(frozen=True)
class Claim:
    id: str
    host: str
    gpus: int
    aggregate: str | None
    group: str | None
    expires: float | None


def asking(uuid, gpus, aggregate, group):
    rule = group and {"name": group, **GROUPS[group]}
    return ask(uuid, gpus=gpus, aggregate=aggregate, group=rule)


def conflicts_of(worker):
    (counted,) = worker.get_counters().values()
    return sum(value for name, _, value in counted if name == "conflicts")


class Cluster(RuleBasedStateMachine):
    def __init__(self, ledger, met):
        super().__init__()
        self.met = met
        self.ledger, self.clock = ledger, [1_900_000_000.0]
        self.claims, self.foreign, self.disabled = {}, Counter(), set()
        self.numbers = itertools.count(1)
        self.meanwhile, self.mishap = [], None
        self.workers = [self.start_worker() for _ in range(3)]
        aggregates = {name: governed(*members) for name, members in AGGREGATES.items()}
        self.workers[0].apply({"aggregates": aggregates})
        for name in RACKS:
            self.report(self.workers[0], name, 0, is_late=False)
        self.patches = pytest.MonkeyPatch()
        self.patches.setattr("scheduler._service.committer.SLOW_S", 60)
        self.rig(Ledger.session, Session.commit)

    def start_worker(self):
        return Clocked(self.ledger, self.clock, claim_timeout=TIMEOUT, host_timeout=10**6)

    def rig(self, session, commit):
        def interrupted(ledger, locked=False, **options):
            if locked:
                meanwhile, self.meanwhile, mishap, self.mishap = (
                    self.meanwhile,
                    [],
                    self.mishap,
                    None,
                )
                for worker, (name, *arguments) in meanwhile:
                    getattr(self, name)(worker, *arguments)
                self.mishap = mishap
            return session(ledger, locked, **options)

        def unlucky(*arguments):
            mishap, self.mishap = self.mishap, None
            if mishap != "commit":
                commit(*arguments)
            if mishap:
                raise errors.Unavailable(f"the {mishap} is lost")

        self.patches.setattr(Ledger, "session", interrupted)
        self.patches.setattr(Session, "commit", unlucky)

    def teardown(self):
        self.patches.undo()
        with contextlib.ExitStack() as opened:
            for worker in [opened.enter_context(w) for w in (*self.workers, self.start_worker())]:
                self.agrees(worker)

    @rule(worker=workers, action=actions, meanwhile=st.lists(actions, max_size=2), mishap=mishaps)
    def act(self, worker, action, meanwhile, mishap):
        self.meanwhile = [(self.workers[worker - 1 - n], a) for n, a in enumerate(meanwhile)]
        self.mishap, self.is_raced = mishap, bool(meanwhile)
        getattr(self, action[0])(self.workers[worker], *action[1:])
        self.meanwhile, self.mishap = [], None

    @rule(worker=workers, ours=selects, theirs=selects)
    def race(self, worker, ours, theirs):
        self.act(worker, ours, [theirs], None)

    @rule(worker=workers, wishes=st.lists(selects, min_size=2, max_size=4), mishap=mishaps)
    def many(self, worker, wishes, mishap):
        self.mishap, self.is_raced = mishap, bool(mishap)
        wishes = [wish[1:] for wish in {wish[1]: wish for wish in wishes}.values()]
        send = partial(self.workers[worker].select_many, [asking(*one) for one in wishes])
        if "Unavailable" in str(answers := self.call(send)):
            answers = send()
        self.mishap = None
        for wish, answer in zip(wishes, answers, strict=True):
            error = getattr(errors, answer["error"]["code"])() if "error" in answer else None
            self.judge(self.workers[worker], error or answer, *wish)

    @rule(worker=workers, name=hosts, wishes=st.lists(selects, max_size=2), mishap=mishaps)
    def batch(self, worker, name, wishes, mishap):
        """A pair is planned ahead and goes stale. It leads a batch, of which one is refused."""
        ours, rival, number = self.workers[worker], self.workers[worker - 1], next(self.numbers)
        pair = [f"pair-{number}-{n}" for n in range(2)]
        wishes = [wish[1:] for wish in {wish[1]: wish for wish in wishes}.values()]
        wishes.insert(1, ("too-large", GPUS + 1, None, None))
        requests = [ask(*pair, force_hosts=[name]), *(asking(*one) for one in wishes)]
        first, *others = [partial(ours.select_destinations, request) for request in requests]
        followers, conflicts = [], conflicts_of(ours)

        def gather(_):
            self.report(rival, name, self.foreign[name], is_late=False)
            self.select(rival, f"rival-{number}", 1, None, None, force_hosts=[name])
            followers.extend(queue_up(ours, others))

        self.gather, self.meanwhile = gather, [(rival, ("gather",))]
        self.mishap, self.is_raced = mishap, True
        outcomes = [in_background(first)]
        outcomes[0].exception()
        answers = [one.exception() or one.result() for one in outcomes + followers]
        self.mishap, self.is_raced = None, bool(mishap)
        self.met["lost"] += all(isinstance(one, errors.Unavailable) for one in answers)
        self.met["refused"] += any(isinstance(one, errors.NoValidHost) for one in answers[1:])
        self.met["stale"] += conflicts_of(ours) > conflicts
        for at, call in enumerate([first, *others]):
            if isinstance(answers[at], errors.Unavailable):
                answers[at] = (again := in_background(call)).exception() or again.result()
        assert isinstance(answers[0], errors.NoValidHost) == (name in self.disabled)
        for uuid in pair:
            ours.release(uuid)
        for wish, answer in zip(wishes, answers[1:], strict=True):
            self.judge(ours, answer, *wish)
        self.release(rival, f"rival-{number}")

    @rule(seconds=st.sampled_from([1, 30, TIMEOUT]))
    def wait(self, seconds):
        self.clock[0] += seconds
        held = self.claims.items()
        self.claims = {key: c for key, c in held if not c.expires or c.expires > self.clock[0]}

    @rule(worker=workers)
    def restart(self, worker):
        self.workers[worker].close()
        self.workers[worker] = self.start_worker()

    @rule(worker=workers)
    def look(self, worker):
        self.agrees(self.workers[worker])

    def call(self, method, *arguments, **options):
        try:
            return method(*arguments, **options)
        except errors.Unavailable as problem:
            assert str(problem).endswith("is lost")
            return method(*arguments, **options)

    def select(self, worker, uuid, *wish, **more):
        try:
            answer = self.call(worker.select_destinations, asking(uuid, *wish) | more)
        except (errors.Conflict, errors.NoValidHost) as problem:
            answer = problem
        self.judge(worker, answer, uuid, *wish)

    def judge(self, worker, answer, uuid, *wish):
        if isinstance(answer, errors.Conflict):
            held = self.claims[uuid]
            assert (held.gpus, held.aggregate, held.group) != wish
        elif isinstance(answer, errors.NoValidHost):
            # A refusal may be decided before the lock, and not know of what came meanwhile.
            if not self.is_raced:
                assert uuid not in self.claims
                booked = {name: self.peak(self.holds(worker), name) for name in RACKS}
                assert not [name for name in RACKS if self.fits(name, *wish, booked[name])]
        else:
            (chosen,) = answer["selections"]
            new = Claim(chosen["claim_id"], chosen["host"], *wish, self.clock[0] + TIMEOUT)
            if uuid not in self.claims:
                assert self.fits(new.host, *wish, booked=0)
            assert replace(self.claims.setdefault(uuid, new), expires=new.expires) == new

    def confirm(self, worker, uuid):
        try:
            confirmed = self.call(worker.confirm, uuid)
        except errors.NotFound:
            assert uuid not in self.claims
        else:
            assert confirmed["claim_id"] == self.claims[uuid].id
            self.claims[uuid] = replace(self.claims[uuid], expires=None)

    def release(self, worker, uuid):
        self.call(worker.release, uuid)
        self.claims.pop(uuid, None)

    def report(self, worker, name, used, is_late):
        self.meanwhile = []  # or a newer report could come first, and this one be late after all
        order = {"boot_id": "first", "seq": 0 if is_late else next(self.numbers)}
        facts = {"topology": {"rack": RACKS[name]}, "used": {"PGPU": used}, "instances": []}
        self.call(worker.update_capabilities, host(name, GPUS, **order, **facts))
        if not is_late:
            self.foreign[name] = used

    def toggle(self, worker, name):
        self.meanwhile = [(w, action) for w, action in self.meanwhile if action[0] != "toggle"]
        if name in self.disabled:
            self.call(worker.enable_host, name)
        else:
            self.call(worker.disable_host, name, "repair")
        self.disabled ^= {name}

    def reserve(self, worker, start):
        name = f"lease-{next(self.numbers)}"
        with contextlib.suppress(errors.NoValidHost):
            self.call(worker.create_lease, ask(f"{name}-0", gpus=1), f"+{start}", 90, id=name)

    def fits(self, name, gpus, aggregate, group, booked):
        members = {c.host for c in self.claims.values() if group and c.group == group}
        is_in_place = {
            None: True,
            "apart": name not in members,
            "together": all(RACKS[other] == RACKS[name] for other in members),
        }
        return (
            name in AGGREGATES.get(aggregate, RACKS)
            and name not in self.disabled
            and is_in_place[group]
            and self.claimed(name) + self.foreign[name] + booked + gpus <= GPUS
        )

    def claimed(self, name):
        return sum(claim.gpus for claim in self.claims.values() if claim.host == name)

    def holds(self, worker):
        return [claim for claim in worker.list_claims() if claim["lease_id"]]

    def peak(self, holds, name):
        """The most GPUs that leases have on a host at any one time."""
        spans = [
            [datetime.fromisoformat(hold[edge]) for edge in ("claimed_at", "ends_at")]
            for hold in holds
            if hold["host"] == name
        ]
        return max((sum(a <= start < b for a, b in spans) for start, _ in spans), default=0)

    def agrees(self, worker):
        listed = {
            claim["instance_uuid"]: (claim["claim_id"], claim["host"], claim["state"] == "pending")
            for claim in worker.list_claims()
            if not claim["lease_id"]
        }
        assert listed == {key: (c.id, c.host, bool(c.expires)) for key, c in self.claims.items()}
        holds = self.holds(worker)
        for name in RACKS:
            assert self.claimed(name) + self.peak(holds, name) <= GPUS


def test_workers_on_one_ledger_behave_as_one(new_ledger):
    met = Counter()
    run_state_machine_as_test(
        lambda: Cluster(new_ledger(), met),
        settings=settings(
            max_examples=10,
            phases=[Phase.generate],
            stateful_step_count=50,
            derandomize=True,
            database=None,
            deadline=None,
            suppress_health_check=list(HealthCheck),
        ),
    )
    assert met["stale"] and met["refused"] and met["lost"]


@pytest.fixture(params=["sqlite", "postgresql", "mariadb"])
def new_ledger(request, tmp_path):
    numbers = itertools.count()

    def create():
        if request.param == "sqlite":
            return f"sqlite:///{tmp_path}/{next(numbers)}.db"
        url = request.getfixturevalue(request.param).new_database()
        with contextlib.closing(Database(url)) as database:
            upgrade(database)
        return url

    return create
