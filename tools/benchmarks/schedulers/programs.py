"""Runs the peers' programs, and only in a network namespace that has nothing but loopback.

They are servers that look for a cluster or a cloud around them, and must find none.
"""

import contextlib
import fcntl
import shutil
import socket
import struct
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

from tools.benchmarks.bench import CheckFailed, Skipped, check
from tools.benchmarks.deployment import cpu_seconds

PATIENCE_S = 120

_NAMES = ("kube-scheduler", "kube-apiserver", "etcd", "nomad")
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1


def find(folder: Path | None) -> dict[str, str]:
    """Their paths, in that folder or else on PATH."""
    paths = {name: shutil.which(name, path=folder) for name in _NAMES}
    if missing := [name for name, path in paths.items() if not path]:
        raise Skipped(
            f"{folder or 'PATH'} lacks {', '.join(missing)}: install conda-forge's "
            "kubernetes-server, etcd and nomad, and put them on PATH or give --programs"
        )
    return {name: str(Path(path).absolute()) for name, path in paths.items()}


def unshare() -> list[str]:
    """What to put before a command, to run it in a new network namespace."""
    if not (shutil.which("unshare") and shutil.which("setpriv")):
        raise Skipped("unshare or setpriv is missing: install the package util-linux")
    # The second is for a user who is not root, and needs user namespaces.
    for prefix in (["unshare", "--net"], ["unshare", "--net", "--map-root-user"]):
        trial = subprocess.run([*prefix, "true"], capture_output=True, text=True)
        if trial.returncode == 0:
            return prefix
    raise Skipped(
        "the peers run only in a network namespace, which takes root or user namespaces "
        f"({trial.stderr.strip()})"
    )


class Programs:
    """Each is killed by the kernel when the thread that started it ends, however that ends."""

    def __init__(self, paths: dict[str, str], folder: Path) -> None:
        others = [name for _, name in socket.if_nameindex() if name != "lo"]
        check(not others, f"the peers run only with loopback alone, and here is also {others}")
        with socket.socket() as handle:
            fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
        self.folder, self._paths = folder, paths
        self._running: dict[str, subprocess.Popen[bytes]] = {}
        #: The CPU of those that were stopped.
        self._spent: dict[str, float] = {}

    def start(self, name: str, *arguments: str) -> None:
        with (self.folder / f"{name}.log").open("ab") as log:
            self._running[name] = subprocess.Popen(
                [shutil.which("setpriv"), "--pdeathsig=KILL", self._paths[name], *arguments],
                cwd=self.folder,
                env={"HOME": str(self.folder)},  # so no proxy, token or address is inherited
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def stop(self, name: str) -> None:
        self._spent[name] = self.cpu_seconds()[name]
        with self._running.pop(name) as process:
            process.kill()

    def version(self, name: str) -> str:
        output = subprocess.check_output([self._paths[name], "--version"], env={}, text=True)
        return output.splitlines()[0]

    def check_alive(self) -> None:
        for name, process in self._running.items():
            if process.poll() is not None:
                raise CheckFailed(f"{name} has exited{self.logs()}")

    def wait_until(self, is_ready: Callable[[], object]) -> None:
        deadline = time.monotonic() + PATIENCE_S
        while time.monotonic() < deadline:
            self.check_alive()
            with contextlib.suppress(OSError, CheckFailed):
                if is_ready():
                    return
            time.sleep(0.2)
        raise CheckFailed(f"the peer is not ready after {PATIENCE_S} s{self.logs()}")

    def cpu_seconds(self) -> dict[str, float]:
        return {n: self._spent.get(n, 0) + cpu_seconds(p.pid) for n, p in self._running.items()}

    def logs(self) -> str:
        return "".join(f"\n{p.name}: {p.read_text()[-1500:]}" for p in self.folder.glob("*.log"))
