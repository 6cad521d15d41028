"""One Nomad server, with its Raft log on disk, on fake nodes.

A job counts as placed when the event stream shows its allocation, which Raft has synced by then.
No Nomad client may run, since it probes the metadata addresses of clouds. The nodes are
registered through the server's RPC port.
"""

import http.client
import json
import socket
import time
import uuid
from collections.abc import Iterator
from typing import Any

import msgpack

from tests.support.servers import free_ports
from tools.benchmarks.bench import check
from tools.benchmarks.schedulers.peer import Api, Peer
from tools.benchmarks.schedulers.programs import Programs
from tools.benchmarks.schedulers.work import (
    CALLERS,
    HOST_CPUS,
    HOST_MEMORY_MB,
    REQUEST_CPUS,
    Host,
    Request,
)
from tools.benchmarks.shapes import Json

#: Of one CPU, since Nomad counts in these.
_MHZ = 2500


class Nomad(Peer):
    def start(self) -> Iterator[str]:
        self._api, port = _start_server(self.programs)
        shares = [self.hosts[n::CALLERS] for n in range(CALLERS)]
        list(self.callers.map(lambda hosts: _register_nodes(port, hosts), shares))
        ready = sum(node["Status"] == "ready" for node in self._get("/v1/nodes"))
        check(ready == len(self.hosts), f"only {ready} of Nomad's nodes are ready")
        stream = self._api.open("/v1/event/stream?topic=Allocation")
        return (event["Key"] for line in stream for event in json.loads(line).get("Events", ()))

    def version(self) -> str:
        return self.programs.version("nomad")

    def submit(self, request: Request) -> None:
        self._register(_job(request))

    def in_bulk(self, count: int) -> list[float]:
        """One job, until its evaluation ends: the stream takes a while to encode so many events."""
        request = Request(f"bulk-{len(self.asked)}", memory_mb=2048, gpus=0, pool="a")
        self.asked += [request] * count
        began = time.monotonic()
        reply = self._register(_job(request, count))
        state = self._get(path := f"/v1/evaluation/{reply['EvalID']}")
        while state["Status"] == "pending":
            state = self._get(f"{path}?index={state['ModifyIndex']}")  # blocks until it changes
        seconds = time.monotonic() - began
        check(state["Status"] == "complete" and not state.get("FailedTGAllocs"), str(state))
        self.wait_for(count)
        return [seconds]

    def placed(self) -> list[tuple[str, str]]:
        allocations = self._get("/v1/allocations?task_states=false")
        return [(a["JobID"], a["NodeName"]) for a in allocations if a["DesiredStatus"] == "run"]

    def _get(self, path: str) -> Any:
        return json.loads(self._api.get(path))

    def _register(self, job: Json) -> Json:
        return json.loads(self._api.post("/v1/jobs", {"Job": job}))


def _start_server(programs: Programs) -> tuple[Api, int]:
    """Returns the HTTP API and the RPC port."""
    ports = dict(zip(("http", "rpc", "serf"), free_ports(3), strict=True))
    settings = {
        "name": "bench",
        "data_dir": str(programs.folder / "data"),
        "bind_addr": "127.0.0.1",
        "ports": ports,
        "advertise": {name: f"127.0.0.1:{port}" for name, port in ports.items()},
        "log_level": "ERROR",
        "disable_update_check": True,
        "client": {"enabled": False},
        "consul": {"auto_advertise": False, "server_auto_join": False, "client_auto_join": False},
        "vault": {"enabled": False},
        "server": {
            "enabled": True,
            "bootstrap_expect": 1,
            "min_heartbeat_ttl": "24h",
            "event_buffer_size": 10_000,  # so that a slow reader misses nothing
            "raft_boltdb": {"no_freelist_sync": True},  # the log itself is still synced
            "client_introduction": {"enforcement": "none"},  # by default, a warning for each node
        },
    }
    (programs.folder / "server.json").write_text(json.dumps(settings))
    programs.start("nomad", "agent", "-config=server.json")
    api = Api(lambda: http.client.HTTPConnection("127.0.0.1", ports["http"]))
    # Nodes and allocations get signed identities, so the leader needs its key first.
    programs.wait_until(lambda: json.loads(api.get("/v1/operator/keyring/keys")))
    return api, ports["rpc"]


def _register_nodes(port: int, hosts: list[Host]) -> None:
    with socket.create_connection(("127.0.0.1", port)) as connection:
        connection.sendall(b"\x01")  # chooses plain RPC
        replies = msgpack.Unpacker(connection.makefile("rb", buffering=0), raw=True)
        for number, host in enumerate(hosts):
            header = {"ServiceMethod": "Node.Register", "Seq": number}
            body = {"Region": "global", "Node": _node(host)}
            connection.sendall(msgpack.packb(header) + msgpack.packb(body))
            error, _ = next(replies)[b"Error"], next(replies)
            check(not error, f"Node.Register: {error!r}")


def _node(host: Host) -> Json:
    cores = [{"ID": n, "Grade": True, "BaseSpeed": _MHZ} for n in range(HOST_CPUS)]
    cards = [{"ID": f"{host.name}-gpu{n}", "Healthy": True} for n in range(host.gpus)]
    gpus = {"Vendor": "example", "Type": "gpu", "Name": "card", "Instances": cards}
    return {
        "ID": str(uuid.uuid4()),
        "SecretID": str(uuid.uuid4()),
        "Name": host.name,
        "Datacenter": "dc1",
        "NodePool": "default",
        "Status": "ready",
        "Attributes": {"kernel.name": "linux", "nomad.version": "1.11.0", "driver.exec": "1"},
        "Drivers": {"exec": {"Detected": True, "Healthy": True}},
        "Meta": host.labels,
        "NodeResources": {
            "Processors": {"Topology": {"Nodes": [0], "Distances": [[10]], "Cores": cores}},
            "Memory": {"MemoryMB": HOST_MEMORY_MB},
            "Disk": {"DiskMB": 2_000_000},
            "Networks": [{"Mode": "host"}],
            "Devices": [gpus] if cards else [],
        },
    }


def _job(request: Request, count: int = 1) -> Json:
    resources = {
        "CPU": REQUEST_CPUS * _MHZ,
        "MemoryMB": request.memory_mb,
        "Devices": [{"Name": "gpu", "Count": request.gpus}] if request.gpus else [],
    }
    task = {"Name": "main", "Driver": "exec", "Config": {"command": "true"}, "Resources": resources}
    group = {"Name": "main", "Count": count, "Tasks": [task]}
    group["Update"] = {"MaxParallel": 0}  # spares it a deployment to write and watch
    return {
        "ID": request.name,
        "Type": "service",
        "Datacenters": ["dc1"],
        "Constraints": [{"LTarget": "${meta.pool}", "Operand": "=", "RTarget": request.pool}],
        "TaskGroups": [group],
    }
