"""kube-scheduler, with a real kube-apiserver and etcd, on fake nodes.

A pod counts as placed when a watch shows its binding, which etcd has synced by then.
"""

import http.client
import json
import re
import secrets
import ssl
from collections.abc import Iterator
from pathlib import Path

from tests.support.servers import free_ports
from tools.benchmarks.bench import CheckFailed
from tools.benchmarks.schedulers.peer import Api, Peer
from tools.benchmarks.schedulers.programs import Programs
from tools.benchmarks.schedulers.work import HOST_CPUS, HOST_MEMORY_MB, REQUEST_CPUS, Host, Request
from tools.benchmarks.shapes import Json

_PODS, _GPU = "/api/v1/namespaces/default/pods", "example.com/gpu"
#: Answers are asked for in this, which costs the server least.
_PROTOBUF = "application/vnd.kubernetes.protobuf"
#: The name, then the uid, then the tag and length of the resource version.
_POD_METADATA = re.compile(rb"(?P<name>request-\d{7}).*?\x2a\x24.{36}\x32(?P<length>.)", re.S)


class Kube(Peer):
    def start(self) -> Iterator[str]:
        self._api = _start_control_plane(self.programs)
        list(self.callers.map(lambda host: self._create("/api/v1/nodes", _node(host)), self.hosts))
        self._start_scheduler()
        return self._bound_pods()

    def version(self) -> str:
        return f"{self.programs.version('kube-scheduler')}, {self.programs.version('etcd')}"

    def submit(self, request: Request) -> None:
        self._create(_PODS, _pod(request))

    def in_bulk(self, count: int) -> list[float]:
        """A backlog that is stored while the scheduler is stopped, so only binding is timed."""
        self.programs.stop("kube-scheduler")
        list(self.callers.map(self.submit, self.new_requests(count)))
        self._start_scheduler()
        first, *_, last = self.wait_for(count)
        return [(last - first) * count / (count - 1)]

    def placed(self) -> list[tuple[str, str]]:
        pods = json.loads(self._api.get(_PODS))["items"]
        return [(pod["metadata"]["name"], pod["spec"]["nodeName"]) for pod in pods]

    def _start_scheduler(self) -> None:
        self.programs.start("kube-scheduler", "--config=scheduler.json", "--secure-port=0", "--v=0")

    def _create(self, path: str, body: Json) -> None:
        self._api.post(f"{path}?fieldValidation=Ignore", body, _PROTOBUF)

    def _bound_pods(self) -> Iterator[str]:
        """The server drops a watch that lags, so this resumes it."""
        path, version = f"{_PODS}?watch=1&fieldSelector=spec.nodeName!%3D&resourceVersion=", "0"
        while True:
            with self._api.open(path + version, _PROTOBUF) as stream:
                while size := stream.read(4):
                    event = stream.read(int.from_bytes(size))
                    if not (found := _POD_METADATA.search(event)):
                        raise CheckFailed(f"the watch failed: {event!r}")
                    version = event[found.end() :][: ord(found["length"])].decode()
                    yield found["name"].decode()


def _start_control_plane(programs: Programs) -> Api:
    client_port, peer_port, port = free_ports(3)
    etcd, peer = f"http://127.0.0.1:{client_port}", f"http://127.0.0.1:{peer_port}"
    programs.start(
        "etcd",
        "--data-dir=etcd",
        f"--listen-client-urls={etcd}",
        f"--advertise-client-urls={etcd}",
        f"--listen-peer-urls={peer}",
        f"--initial-advertise-peer-urls={peer}",
        f"--initial-cluster=default={peer}",
        "--logger=zap",
        "--log-level=error",
    )
    token, certificate = secrets.token_hex(16), programs.folder / "certs/apiserver.crt"
    (programs.folder / "tokens.csv").write_text(f"{token},bench,bench,system:masters\n")
    programs.start(
        "kube-apiserver",
        f"--etcd-servers={etcd}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        f"--secure-port={port}",
        "--endpoint-reconciler-type=none",
        "--service-cluster-ip-range=10.0.0.0/24",
        "--cert-dir=certs",
        "--token-auth-file=tokens.csv",
        "--authorization-mode=AlwaysAllow",
        # It insists on such a key, so it is given the one that it makes for TLS.
        "--service-account-key-file=certs/apiserver.key",
        "--service-account-signing-key-file=certs/apiserver.key",
        f"--service-account-issuer=https://127.0.0.1:{port}",
        # These two wait for controllers, and none runs.
        "--disable-admission-plugins=ServiceAccount,TaintNodesByCondition",
        "--enable-priority-and-fairness=false",
        "--max-requests-inflight=0",
        "--max-mutating-requests-inflight=0",
        "--profiling=false",
        "--v=0",
    )
    _configure_scheduler(programs.folder, port, token, certificate)

    def connect() -> http.client.HTTPSConnection:
        trust = ssl.create_default_context(cafile=certificate)
        return http.client.HTTPSConnection("127.0.0.1", port, context=trust)

    api = Api(connect, Authorization=f"Bearer {token}")
    programs.wait_until(lambda: api.get("/readyz") and api.get("/api/v1/namespaces/default"))
    return api


def _configure_scheduler(folder: Path, port: int, token: str, certificate: Path) -> None:
    cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority": str(certificate)}
    access = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "bench", "cluster": cluster}],
        "users": [{"name": "bench", "user": {"token": token}}],
        "contexts": [{"name": "bench", "context": {"cluster": "bench", "user": "bench"}}],
        "current-context": "bench",
    }
    settings = {
        "apiVersion": "kubescheduler.config.k8s.io/v1",
        "kind": "KubeSchedulerConfiguration",
        "clientConnection": {"kubeconfig": "access.json", "qps": 100_000, "burst": 100_000},
        "leaderElection": {"leaderElect": False},
        "enableProfiling": False,
        "enableContentionProfiling": False,
    }
    (folder / "access.json").write_text(json.dumps(access))
    (folder / "scheduler.json").write_text(json.dumps(settings))


def _node(host: Host) -> Json:
    room = {"cpu": str(HOST_CPUS), "memory": f"{HOST_MEMORY_MB}Mi", "pods": "110"}
    room |= {_GPU: str(host.gpus)} if host.gpus else {}
    ready = {"type": "Ready", "status": "True"}
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": host.name, "labels": host.labels},
        "status": {"capacity": room, "allocatable": room, "conditions": [ready]},
    }


def _pod(request: Request) -> Json:
    gpus = {_GPU: str(request.gpus)} if request.gpus else {}
    amounts = {"cpu": str(REQUEST_CPUS), "memory": f"{request.memory_mb}Mi", **gpus}
    container = {"name": "main", "image": "none", "resources": {"limits": amounts}}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": request.name},
        # Its requests default to its limits.
        "spec": {"containers": [container], "nodeSelector": {"pool": request.pool}},
    }
