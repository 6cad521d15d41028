"""An XML-RPC server on loopback that answers as oned 7.4 does, in the calls that the gateway makes.

It follows `VirtualMachineAPI::deploy`, `DispatchManager` and `HostSharePCI` of OpenNebula's source.
"""

import itertools
import threading
from xml.etree import ElementTree
from xml.sax.saxutils import escape
from xmlrpc.server import SimpleXMLRPCRequestHandler, SimpleXMLRPCServer

from lxml import etree

SESSION = "oneadmin:open sesame"
STATES = {
    "PENDING": (1, 0),
    "HOLD": (2, 0),
    "STOPPED": (4, 0),
    "SUSPENDED": (5, 0),
    "POWEROFF": (8, 0),
    "UNDEPLOYED": (9, 0),
    "RUNNING": (3, 3),
    "SAVE_STOP": (3, 5),
    "PROLOG": (3, 1),
    "SHUTDOWN": (3, 12),
    "SHUTDOWN_UNDEPLOY": (3, 29),
    "BOOT_FAILURE": (3, 36),
    "DONE": (6, 0),
}
A100, H100, NIC = ("10de", "20b0", "0302"), ("10de", "2330", "0302"), ("15b3", "101b", "0200")

_OFF_HOST = ("PENDING", "HOLD", "STOPPED", "UNDEPLOYED")
_AT_ONCE = dict.fromkeys(("PENDING", "HOLD", "STOPPED", "UNDEPLOYED", "BOOT_FAILURE"), "DONE")
#: For each action, the state to which it takes each state that allows it.
_ACTIONS = {
    "stop": {"RUNNING": "SAVE_STOP", "SUSPENDED": "SAVE_STOP"},
    "undeploy": {"RUNNING": "SHUTDOWN_UNDEPLOY", "POWEROFF": "UNDEPLOYED"},
    "undeploy-hard": dict.fromkeys(("RUNNING", "SHUTDOWN_UNDEPLOY"), "SHUTDOWN_UNDEPLOY"),
    "terminate": _AT_ONCE | {"RUNNING": "SHUTDOWN"},
    "terminate-hard": _AT_ONCE | dict.fromkeys(("RUNNING", "SHUTDOWN", "POWEROFF"), "SHUTDOWN"),
}
_ACTION_CODES = {"undeploy": 5, "undeploy-hard": 6, "stop": 9, "terminate-hard": 28}
_NEXT = {
    "PROLOG": "RUNNING",
    "SAVE_STOP": "STOPPED",
    "SHUTDOWN": "DONE",
    "SHUTDOWN_UNDEPLOY": "UNDEPLOYED",
}
_SCHEMAS = {"HOST_POOL": "host_pool.xsd", "VM_POOL": "vm_pool_extended.xsd"}


def xml(tag, value):
    if isinstance(value, list):
        return "".join(xml(tag, one) for one in value)
    if isinstance(value, dict):
        return f"<{tag}>{''.join(xml(*item) for item in value.items())}</{tag}>"
    return f"<{tag}>{escape(str(value))}</{tag}>"


def _zeros(names):
    return dict.fromkeys(names.split(), 0)


class No(Exception):
    pass


class Vm:
    def __init__(self, number, submitted_at, state, uid, template, user_template):
        self.id, self.submitted_at, self.state, self.uid = number, submitted_at, state, uid
        self.template, self.user_template = template, user_template
        self.host = self.datastore = None
        self.last_action, self.is_locked = 0, False

    @property
    def where(self):
        return self.host.name if self.state not in (*_OFF_HOST, "DONE") else None

    @property
    def message(self):
        return self.user_template.get("SCHED_MESSAGE", "")

    def described(self):
        state, lcm_state = STATES[self.state]
        group = "oneadmin" if self.uid == 0 else "users"
        history = self.host and {
            "OID": self.id,
            "SEQ": 0,
            "HOSTNAME": self.host.name,
            "HID": self.host.id,
            **_zeros("CID STIME ETIME VM_MAD TM_MAD"),
            "DS_ID": self.datastore,
            **_zeros("PLAN_ID ACTION_ID PSTIME PETIME RSTIME RETIME ESTIME EETIME"),
            "ACTION": self.last_action,
            **_zeros("UID GID REQUEST_ID"),
        }
        template = self.template | {"TM_MAD_SYSTEM": "ssh", "VMID": self.id}
        rights = [f"{who}_{right}" for who in ("OWNER", "GROUP", "OTHER") for right in "UMA"]
        return {
            "ID": self.id,
            "UID": self.uid,
            "GID": min(self.uid, 1),
            "UNAME": f"u{self.uid}",
            "GNAME": group,
            "NAME": f"vm{self.id}",
            "PERMISSIONS": dict.fromkeys(rights, 0),
            "LAST_POLL": 0,
            "STATE": state,
            "LCM_STATE": lcm_state,
            **_zeros("PREV_STATE PREV_LCM_STATE RESCHED"),
            "STIME": self.submitted_at,
            "ETIME": 0,
            "DEPLOY_ID": "",
            "LOCK": [{"LOCKED": 1}] * self.is_locked,
            "MONITORING": {},
            "SCHED_ACTIONS": {},
            "TEMPLATE": dict(sorted(template.items())),
            "USER_TEMPLATE": self.user_template,
            "HISTORY_RECORDS": {"HISTORY": history or []},
            "BACKUPS": {"BACKUP_CONFIG": {}, "BACKUP_IDS": {}},
        }


class Host:
    def __init__(self, number, name, cpus, memory_mb, devices, cluster, template):
        self.id, self.name, self.cpus, self.memory_mb = number, name, cpus, memory_mb
        self.devices, self.cluster, self.template = devices, cluster, template
        self.state, self.free_disk_mb = 2, 10**6
        #: The VM that has each device, by its number.
        self.holders = {}

    def described(self, vms):
        def device(number, vendor, product, kind):
            holder = self.holders.get(number)
            return {
                "ADDRESS": f"0000:{number:02x}:00:0",
                "BUS": f"{number:02x}",
                "CLASS": kind,
                "CLASS_NAME": "",
                "DEVICE": product,
                **_zeros("DEVICE_NAME DOMAIN FUNCTION IFNAME NUMA_NODE SHORT_ADDRESS SLOT SRIOV"),
                "TYPE": f"{vendor}:{product}:{kind}",
                "VENDOR": vendor,
                "VENDOR_NAME": "",
                "VMID": holder.id if holder in vms else -1,
            }

        disks = {"DISK_USAGE": 0, "FREE_DISK": self.free_disk_mb, "MAX_DISK": 0, "USED_DISK": 0}
        share = {
            **_zeros("MEM_USAGE CPU_USAGE TOTAL_MEM TOTAL_CPU"),
            "MAX_MEM": self.memory_mb * 1024,
            "MAX_CPU": self.cpus * 100,
            "RUNNING_VMS": len(vms),
            "VMS_THREAD": 1,
            "DATASTORES": disks,
            "PCI_DEVICES": {"PCI": [device(n, *one) for n, one in enumerate(self.devices)]},
            "NUMA_NODES": {},
        }
        return {
            "ID": self.id,
            "NAME": self.name,
            "STATE": self.state,
            "PREV_STATE": 0,
            "IM_MAD": "kvm",
            "VM_MAD": "kvm",
            "CLUSTER_ID": self.cluster,
            "CLUSTER": "",
            "HOST_SHARE": share,
            "VMS": {"ID": [vm.id for vm in vms]},
            "TEMPLATE": self.template,
            "MONITORING": {"CAPACITY": {"FREE_CPU": 150}},
        }


class Oned:
    def __init__(self, clock, schemas=None):
        self._clock, self._numbers = clock, itertools.count()
        self._schemas = {
            root: etree.XMLSchema(etree.parse(schemas / name))
            for root, name in (_SCHEMAS.items() if schemas else ())
        }
        self.hosts, self.vms, self.rules = [], [], []
        self.clusters = {0: {"NAME": "default", "TEMPLATE": {}}}
        self.datastores = {}
        self.add_datastore(0, clusters=[0, 100, 101])
        #: Each call that would change something, and each reply that broke its schema.
        self.changes, self.faults = [], []
        #: Called with a method's name when its work is done, and before its answer.
        self.before_answering = lambda _: None
        #: The hosts on which no deployment is accepted.
        self.declining = set()
        self.callers_group = 0

    def __enter__(self):
        class Handler(SimpleXMLRPCRequestHandler):
            rpc_paths = ("/RPC2",)

        self._server = SimpleXMLRPCServer(("127.0.0.1", 0), Handler, logRequests=False)
        self._server.register_instance(self)
        self.url = f"http://127.0.0.1:{self._server.server_address[1]}/RPC2"
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
        assert not self.faults

    def add_host(self, name, cpus=8, memory_mb=16384, devices=(), cluster=0, **template):
        self.hosts.append(Host(len(self.hosts), name, cpus, memory_mb, devices, cluster, template))
        return self.hosts[-1]

    def add_datastore(self, number, clusters=(0,), **more):
        plain = {"UID": 0, "GID": 0, "NAME": f"ds{number}", "PERMISSIONS": {"OTHER_U": 1}}
        plain |= {"TYPE": 1, "STATE": 0, "CLUSTERS": {"ID": list(clusters)}, "FREE_MB": 10**6}
        self.datastores[number] = {"ID": number, **plain, "TEMPLATE": {}} | more

    def submit(self, cpu=1, memory=1024, pci=(), state="PENDING", uid=0, template=None, **user):
        fields = ("VENDOR", "DEVICE", "CLASS")
        wanted = [{f: x for f, x in zip(fields, one, strict=True) if x} for one in pci]
        template = {"CPU": cpu, "MEMORY": memory, "PCI": wanted, **(template or {})}
        self.vms.append(Vm(next(self._numbers), int(self._clock()), state, uid, template, user))
        return self.vms[-1]

    def settle(self):
        """The drivers and the guests finish what they were doing."""
        for vm in self.vms:
            vm.state = _NEXT.get(vm.state, vm.state)

    def deploy(self, number, host_id, enforce, datastore):
        vm, host = self._vm(number), next(one for one in self.hosts if one.id == host_id)
        if vm.state not in _OFF_HOST:
            raise No(f"Deploy action is not available for state {vm.state}")
        if host.cluster not in self.datastores[datastore]["CLUSTERS"]["ID"]:
            raise No("datastore and host are not in the same cluster")
        if host.name in self.declining:
            raise No("Cluster quota exceeded")
        there, holders = [*self._on(host), vm], {}
        for key, most in (("CPU", host.cpus), ("MEMORY", host.memory_mb)):
            if enforce and sum(float(one.template[key]) for one in there) > most:
                raise No(f"Not enough {key}")
        for wanted in vm.template["PCI"]:
            free = (
                n
                for n, device in enumerate(host.devices)
                if host.holders.get(n) not in there[:-1] and n not in holders
                if set(wanted.values()) <= set(device)
            )
            if (found := next(free, None)) is None:
                raise No("Unavailable PCI device.")
            holders[found] = vm
        host.holders = {n: one for n, one in host.holders.items() if one is not vm} | holders
        vm.host, vm.datastore, vm.state, vm.last_action = host, datastore, "PROLOG", 0
        return number

    def _action(self, action, number):
        vm = self._vm(number)
        if vm.is_locked or vm.state not in _ACTIONS[action]:
            raise No(f"This action is not available for state {vm.state}")
        vm.state, vm.last_action = _ACTIONS[action][vm.state], _ACTION_CODES.get(action, 0)
        return number

    def _update(self, number, template, kind):
        assert kind == 1, "anything else would replace the user's template"
        attributes = {one.tag: one.text or "" for one in ElementTree.fromstring(template)}
        self._vm(number).user_template |= attributes
        return number

    def _unlock(self, number):
        self._vm(number).is_locked = False
        return number

    def _vm(self, number):
        if found := next((vm for vm in self.vms if vm.id == number), None):
            return found
        raise No(f"Error getting virtual machine [{number}].")

    def _on(self, host):
        return [vm for vm in self.vms if vm.where == host.name]

    def _vm_pool(self, *selection):
        assert selection == (-2, -1, -1, -1)
        return self._pool("VM", [vm.described() for vm in self.vms if vm.state != "DONE"])

    def _pool(self, kind, members):
        text = xml(f"{kind}_POOL", {kind: members})
        if schema := self._schemas.get(f"{kind}_POOL"):
            qualified = text.replace(">", ' xmlns="http://opennebula.org/XMLSchema">', 1)
            schema.assertValid(etree.fromstring(qualified))
        return text

    def _dispatch(self, method, arguments):
        session, *arguments = arguments
        if session != SESSION:
            return [False, "User couldn't be authenticated, aborting call.", 0x0100]
        changing = {"deploy": self.deploy, "action": self._action, "update": self._update}
        changing["unlock"] = self._unlock
        users = [{"ID": uid, "GROUPS": {"ID": min(uid, 1)}} for uid in (0, 7, 8)]
        clusters = [{"ID": number, **one} for number, one in self.clusters.items()]
        handlers = {
            "one.hostpool.info": lambda: self._pool(
                "HOST", [host.described(self._on(host)) for host in self.hosts]
            ),
            "one.vmpool.infoextended": self._vm_pool,
            "one.clusterpool.info": lambda: self._pool("CLUSTER", clusters),
            "one.datastorepool.info": lambda: self._pool("DATASTORE", [*self.datastores.values()]),
            "one.userpool.info": lambda: self._pool("USER", users),
            "one.user.info": lambda _: xml("USER", {"GROUPS": {"ID": self.callers_group}}),
            "one.vm.info": lambda number: xml("VM", self._vm(number).described()),
            "one.acl.info": lambda: self._pool("ACL", self.rules),
            **{f"one.vm.{name}": handler for name, handler in changing.items()},
        }
        if method.removeprefix("one.vm.") in changing:
            self.changes.append((method.removeprefix("one.vm."), *arguments))
        try:
            answer = [True, handlers[method](*arguments), 0]
        except No as refusal:
            answer = [False, f"[{method}] {refusal}", 0x0800]
        except Exception as fault:
            self.faults.append(fault)
            raise
        self.before_answering(method)
        return answer
