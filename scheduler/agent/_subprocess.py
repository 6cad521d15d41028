"""Runs a probe's command, within limits of time and output."""

import atexit
import contextlib
import functools
import os
import selectors
import signal
import subprocess
import time
from collections.abc import Sequence

from scheduler.agent._probe_api import ProbeError

_MOST_BYTES = 2**24


class CommandFailed(ProbeError):
    """It ended by itself, with a status other than 0."""


def output_of(command: Sequence[str], timeout: float) -> bytes:
    deadline = time.monotonic() + timeout
    pipe = subprocess.PIPE
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe, start_new_session=True
    ) as process:
        kill = functools.partial(_kill, process)
        atexit.register(kill)
        try:
            output, complaint = _read(process, deadline)
            status = process.wait(deadline - time.monotonic())
        except (TimeoutError, subprocess.TimeoutExpired):
            raise ProbeError(f"no answer in {timeout:g} s") from None
        finally:
            kill()
            atexit.unregister(kill)
    if status:
        last_words = complaint.decode(errors="replace").strip().rpartition("\n")[2]
        raise CommandFailed(f"exit status {status}: {last_words}".removesuffix(": "))
    return output


def _read(process: subprocess.Popen[bytes], deadline: float) -> tuple[bytes, bytes]:
    """As `communicate`, which would let a runaway command fill the agent's memory."""
    output, complaint = bytearray(), bytearray()
    with selectors.DefaultSelector() as pipes:
        for pipe, content in (process.stdout, output), (process.stderr, complaint):
            assert pipe
            pipes.register(pipe, selectors.EVENT_READ, content)
        while pipes.get_map():
            if (left := deadline - time.monotonic()) <= 0:
                raise TimeoutError
            for key, _ in pipes.select(left):
                if chunk := os.read(key.fd, 2**16):
                    key.data.extend(chunk)
                else:
                    pipes.unregister(key.fd)
            if len(output) + len(complaint) > _MOST_BYTES:
                raise ProbeError(f"printed more than {_MOST_BYTES >> 20} MB")
    return bytes(output), bytes(complaint)


def _kill(process: subprocess.Popen[bytes]) -> None:
    """With its children. Once it has been waited for, its number may be another's."""
    if process.returncode is None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
