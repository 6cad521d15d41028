"""Looks at OpenNebula, round after round, and does for each VM what is due."""

import re
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from oslo_config import cfg
from oslo_log import log
from oslo_service import systemd

from scheduler._client import Client, Json
from scheduler._integrations.opennebula.cloud import Cloud
from scheduler._integrations.opennebula.mirror import Mirror
from scheduler._integrations.opennebula.objects import Unfit, Vm
from scheduler._integrations.opennebula.oned import Declined, Oned
from scheduler._integrations.opennebula.steps import Step, next_step
from scheduler._integrations.opennebula.terms import asks_for_a_lease, terms_of
from scheduler.errors import Conflict, NotFound, NoValidHost, SchedulerError, Unavailable

LOG = log.getLogger(__name__)

# A refused VM is tried again sooner only if it, or a host, has changed.
_RETRY_S = 60
_HOSTS_TRIED = 3
_NOT_PLACED = "Cannot be placed"
_OUR_INSTANCE = re.compile("@one-[0-9]+")
_OUR_LEASE = re.compile("@one-([0-9]+)-[0-9]+")


class _Attempt(NamedTuple):
    asked: object
    at: float


class Gateway:
    def __init__(
        self, conf: cfg.ConfigOpts, client: Client, clock: Callable[[], float] = time.time
    ) -> None:
        self._options, self._client, self._clock = conf.opennebula, client, clock
        self._oned, self._mirror = Oned(conf), Mirror(client)
        self._refused: dict[int, _Attempt] = {}

    def run(self, stop: threading.Event) -> None:
        LOG.info("Scheduling for OpenNebula at %s, with %s", self._oned.endpoint, self._client)
        systemd.notify_once()
        outage = None
        while not stop.is_set():
            try:
                self.make_a_round(stop)
                if outage:
                    LOG.info("Scheduling again")
                outage = None
            except SchedulerError as problem:
                if outage != _cause(str(problem)):
                    LOG.error("Will try again: %s", problem)
                outage = _cause(str(problem))
            stop.wait(self._options.poll_interval)

    def make_a_round(self, stop: threading.Event | None = None) -> None:
        self._oned.check_account()
        state = self._client.get_mirror_state()
        cloud = Cloud(self._oned, self._options.zone_id)
        leases = {one["id"]: one for one in self._client.list_leases()}
        has_freed = self._let_go(cloud, leases)
        if self._mirror.copy(cloud, state) or has_freed:
            self._refused.clear()
        # Those on hosts come first, so that no trouble with a new VM keeps a lease from ending.
        for vm in sorted(cloud.vms.values(), key=lambda vm: (vm.host_id is None, vm.id)):
            if stop and stop.is_set():
                return
            if not (vm.is_locked and vm.host_id is None):
                self._attend(cloud, vm, leases.get(vm.lease_id))

    def _let_go(self, cloud: Cloud, leases: dict[str, Json]) -> bool:
        """Release the claims of VMs that are on no host, and end the leases of those now gone."""
        placed = {vm.instance for vm in cloud.vms.values() if vm.host_id is not None}
        left = [
            claim
            for claim in self._client.list_claims()
            if _OUR_INSTANCE.fullmatch(claim["instance_uuid"])
            and claim["state"] in ("pending", "active")
            and claim["instance_uuid"] not in placed
        ]
        for claim in left:
            self._client.release(claim["instance_uuid"], claim["claim_id"])
        gone = leases.keys() - {vm.lease_id for vm in cloud.vms.values()}
        for lease_id in (ours := list(filter(self._is_of_a_finished_vm, gone))):
            self._client.end_lease(lease_id)
        return bool(left or ours)

    def _is_of_a_finished_vm(self, lease_id: str) -> bool:
        """It is not enough that a reading lacks the VM: were it back, it would be terminated."""
        named = _OUR_LEASE.fullmatch(lease_id)
        vm = self._oned.vm(int(named[1])) if named else None
        return vm is not None and (vm.state, vm.lease_id) == ("DONE", lease_id)

    def _attend(self, cloud: Cloud, vm: Vm, lease: Json | None) -> None:
        if vm.host_id is not None and vm.message.startswith(_NOT_PLACED):
            self._annotate(vm, vm.MESSAGE, "")
        try:
            if lease or asks_for_a_lease(vm):
                self._follow_lease(cloud, vm, lease or self._finished_lease(vm))
            elif self._is_waiting(vm) and self._is_due(vm):
                self._place(cloud, vm)
        except Unavailable:
            raise
        except (Unfit, Declined, SchedulerError) as problem:
            self._refused[vm.id] = _Attempt(_asked(vm), self._clock())
            failure = _NOT_PLACED if vm.host_id is None else "Cannot be held to its lease"
            self._annotate(vm, vm.MESSAGE, f"{failure}: {problem}")

    def _follow_lease(self, cloud: Cloud, vm: Vm, lease: Json | None) -> None:
        if not lease:
            if not (vm.state in ("PENDING", "HOLD") and self._is_due(vm)):
                return
            terms = terms_of(vm, self._clock())
            lease = self._client.create_lease(cloud.request_for(vm), *terms, id=vm.lease_id)
        match step := self._next_step(vm, lease):
            case None:
                pass
            case "deploy":
                if self._is_due(vm):
                    cloud.check_size(vm, lease)
                    self._deploy(cloud, vm, self._claim({"lease": vm.lease_id}))
            case "wait":
                self._annotate(vm, vm.MESSAGE, _waiting_for(lease))
            case "unmark":
                self._annotate(vm, vm.SUSPENDED_MARK, "")
            # The round's list of leases may be from before an extension.
            case _ if step == self._next_step(vm, self._client.get_lease(vm.lease_id)):
                self._enforce(vm, step)

    def _next_step(self, vm: Vm, lease: Json) -> Step | None:
        return next_step(vm, lease, self._clock(), self._options.lease_lead_time)

    def _enforce(self, vm: Vm, action: str) -> None:
        if vm.is_locked:
            self._oned.unlock(vm.id)
        # One that its owner had turned off is not ours to turn on again.
        is_to_resume = vm.state in ("RUNNING", "UNKNOWN") and not action.startswith("terminate")
        if is_to_resume and not vm.is_marked_suspended:
            self._oned.annotate(vm.id, vm.SUSPENDED_MARK, "YES")
        self._oned.act(vm.id, action)
        LOG.info("VM %d: %s, as lease %s has it", vm.id, action, vm.lease_id)

    def _place(self, cloud: Cloud, vm: Vm) -> None:
        """oned has checks of its own, such as on pinned CPUs, which another host may pass."""
        request, declined = cloud.request_for(vm) | {"mirrored": True}, dict[str, Declined]()
        while len(declined) < _HOSTS_TRIED:
            try:
                selection = self._claim(request | {"ignore_hosts": list(declined)})
            except NoValidHost:
                if not declined:
                    raise
                break
            try:
                return self._deploy(cloud, vm, selection)
            except Declined as problem:
                declined[selection["host"]] = problem
        raise next(iter(declined.values()))

    def _claim(self, request: Json) -> Json:
        (selection,) = self._client.select_destinations(request)["selections"]
        return dict(selection)

    def _deploy(self, cloud: Cloud, vm: Vm, selection: Json) -> None:
        """If oned does not answer, the claim stays until the next round can tell."""
        try:
            self._client.confirm(vm.instance, selection["claim_id"])
            if not (host := cloud.hosts.get(selection["host"])):
                raise Unfit("its host has gone")
            self._oned.deploy(vm.id, host.id, cloud.datastore_for(vm, host).id)
        except (Unfit, Declined, Conflict):
            self._client.release(vm.instance, selection["claim_id"])
            raise
        host.vm_ids.add(vm.id)
        LOG.info("VM %d is deployed on %s", vm.id, host.name)
        self._annotate(vm, vm.MESSAGE, "")
        self._annotate(vm, vm.SUSPENDED_MARK, "")

    def _finished_lease(self, vm: Vm) -> Json | None:
        try:
            return self._client.get_lease(vm.lease_id)
        except NotFound:
            return None

    def _is_waiting(self, vm: Vm) -> bool:
        return vm.state == "PENDING" or (vm.state == "HOLD" and self._options.take_held)

    def _is_due(self, vm: Vm) -> bool:
        last = self._refused.get(vm.id)
        return not last or last.asked != _asked(vm) or self._clock() - last.at >= _RETRY_S

    def _annotate(self, vm: Vm, attribute: str, text: str) -> None:
        if _cause(text) == _cause(vm.text(f"USER_TEMPLATE/{attribute}")):
            return
        try:
            self._oned.annotate(vm.id, attribute, text)
        except Declined as problem:
            LOG.warning("VM %d cannot be given its %s: %s", vm.id, attribute, problem)
        if text:
            LOG.info("VM %d: %s", vm.id, text)


def _asked(vm: Vm) -> object:
    parts = (*vm.xml.iterfind("TEMPLATE/*"), *vm.xml.iterfind("USER_TEMPLATE/*"))
    return [(part.tag, *part.itertext()) for part in parts if part.tag != vm.MESSAGE]


def _waiting_for(lease: Json) -> str:
    if lease["state"] in ("ended", "cancelled"):
        return f"Lease {lease['id']} is over, and the VM was never deployed"
    if lease["state"] == "active":
        return f"Lease {lease['id']} is about to {'be preempted' if lease['owed'] else 'end'}"
    when = f"starts at {lease['start']}" if lease["start"] else "is in the queue"
    risk = f", and is at risk: {lease['at_risk']}" if lease["at_risk"] else ""
    return f"Lease {lease['id']} {when}{risk}"


def _cause(message: str) -> str:
    """Without what differs from one attempt to the next."""
    return re.sub(r" \(request [\w-]+\)$|0x[0-9a-f]+", "", message)
