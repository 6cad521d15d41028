"""One reading of OpenNebula, and where it lets each VM go."""

from collections.abc import Callable
from functools import cached_property

from scheduler._client import Json
from scheduler._integrations.opennebula import requirements
from scheduler._integrations.opennebula.amounts import (
    Kind,
    devices_of,
    flavor_of,
    has_very_devices,
    needs_of,
    totals_of,
)
from scheduler._integrations.opennebula.objects import Datastore, Host, Object, Unfit, Vm
from scheduler._integrations.opennebula.oned import Oned
from scheduler._integrations.opennebula.rights import Rights
from scheduler._model.flavor import Flavor


class Cloud:
    """What only a waiting VM needs is read when one first does."""

    def __init__(self, oned: Oned, zone: int) -> None:
        self._oned, self._zone = oned, zone
        self.clusters = {one.id: one for one in map(Object, oned.pool("clusterpool.info"))}
        self.hosts: dict[str, Host] = {}
        for xml in oned.pool("hostpool.info"):
            host = Host(xml, self.clusters.get(Object(xml).number("CLUSTER_ID")))
            self.hosts[host.name] = host
        self.vms = {vm.id: vm for vm in map(Vm, oned.vms())}
        # A host lists a VM only a moment after it is deployed.
        by_id = {host.id: host for host in self.hosts.values()}
        for vm in self.vms.values():
            if vm.host_id in by_id:
                by_id[vm.host_id].vm_ids.add(vm.id)

    def request_for(self, vm: Vm) -> Json:
        if vm.each("TEMPLATE/VMGROUP"):
            raise Unfit("VMGROUP is not supported")
        if any(nic.text("NETWORK_MODE").lower() == "auto" for nic in vm.each("TEMPLATE/NIC")):
            raise Unfit("a NIC with NETWORK_MODE=auto is not supported: name its network")
        return {
            "flavor": self._flavor_of(vm),
            "instances": [{"uuid": vm.instance}],
            "project_id": vm.project,
            "force_hosts": sorted(host.name for host in self._hosts_for(vm)),
        }

    def is_suited(self, vm: Vm, lease: Json) -> bool:
        """Whether the VM can use an active lease's room. Raises if no room of that size will do."""
        if not lease["selections"]:
            return False
        (room,) = lease["selections"]
        if needs_of(vm, self._kinds) != totals_of(room):
            raise Unfit("its CPU, MEMORY or PCI has changed since its lease was made")
        now, booked = (Flavor(**one) for one in (self._flavor_of(vm), lease["request"]["flavor"]))
        # oned writes the device that it picks into the template, and from then on takes no other.
        has_its_devices = now == booked or has_very_devices(vm, room)
        return has_its_devices and any(host.name == room["host"] for host in self._hosts_for(vm))

    def datastore_for(self, vm: Vm, host: Host) -> Datastore:
        """The system datastore with the most space."""
        if not (usable := _usable(self._datastores_for(vm), vm, host)):
            raise Unfit("its host has no system datastore for it")
        return max(usable, key=lambda store: store.free_mb_for(host))

    def _hosts_for(self, vm: Vm) -> list[Host]:
        stores, rights = self._datastores_for(vm), self._rights_of(vm)
        tests: dict[str, Callable[[Host], object]] = {
            "is open to the VM's owner, by the ACLs": rights.allow_host,
            "suits its images and networks": _test(vm, "TEMPLATE/AUTOMATIC_REQUIREMENTS"),
            "meets SCHED_REQUIREMENTS": _test(vm, "USER_TEMPLATE/SCHED_REQUIREMENTS"),
            "has a system datastore that it may use, with space": lambda h: _usable(stores, vm, h),
        }
        hosts = list(self.hosts.values())
        for condition, test in tests.items():
            if not (passing := list(filter(test, hosts))):
                raise Unfit(f"none of {len(hosts)} possible hosts {condition}")
            hosts = passing
        return hosts

    def _datastores_for(self, vm: Vm) -> list[Datastore]:
        if (own := vm.datastore_id) is not None:
            return [store for store in self._datastores if store.id == own]
        tests = (
            self._rights_of(vm).allow_datastore,
            _test(vm, "TEMPLATE/AUTOMATIC_DS_REQUIREMENTS"),
            _test(vm, "USER_TEMPLATE/SCHED_DS_REQUIREMENTS"),
        )
        return [store for store in self._datastores if all(test(store) for test in tests)]

    def _flavor_of(self, vm: Vm) -> Json:
        return flavor_of(vm, self._kinds)

    def _rights_of(self, vm: Vm) -> Rights:
        return Rights(vm, self._groups.get(vm.number("UID"), set()), self._rules, self._zone)

    @cached_property
    def _kinds(self) -> set[Kind]:
        return {Kind.of(pci) for host in self.hosts.values() for pci in devices_of(host)}

    @cached_property
    def _datastores(self) -> list[Datastore]:
        stores = map(Datastore, self._oned.pool("datastorepool.info"))
        return [store for store in stores if store.takes_vms]

    @cached_property
    def _groups(self) -> dict[int, set[int]]:
        users = (Object(xml) for xml in self._oned.pool("userpool.info") if xml.tag == "USER")
        return {user.id: user.ids("GROUPS") for user in users}

    @cached_property
    def _rules(self) -> list[Object]:
        return list(map(Object, self._oned.pool("acl.info")))


def _usable(stores: list[Datastore], vm: Vm, host: Host) -> list[Datastore]:
    near = [store for store in stores if host.cluster_id in store.cluster_ids]
    if vm.datastore_id is not None:
        return near  # its disks are there already
    return [store for store in near if store.free_mb_for(host) >= vm.system_disk_mb]


def _test(vm: Vm, path: str) -> requirements.Test:
    def test(one: Object) -> bool:
        try:
            return requirements.parse(expression)(one)
        except Unfit as problem:
            raise Unfit(f"{path.partition('/')[2]}: {problem}") from None

    expression = vm.text(path)
    return test
