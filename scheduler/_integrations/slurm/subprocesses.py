"""Runs Slurm's commands, and the site's."""

import contextlib
import subprocess
import tempfile
from collections.abc import Mapping, Sequence

import psutil

from scheduler.errors import Unavailable


def output_of(command: Sequence[str], environment: Mapping[str, str], timeout: float) -> str:
    """It stays in this process group, so that it dies with a hook that slurmctld kills."""
    # Not pipes, which a VM that it leaves running would hold open.
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as complaint:
        try:
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=output, stderr=complaint, env=environment
            )
        except OSError as problem:
            raise Unavailable(f"cannot run {command[0]}: {problem.strerror}") from None
        try:
            status = process.wait(timeout)
        except subprocess.TimeoutExpired:
            _kill(process)
            raise Unavailable(f"{command[0]} did not end in {timeout:g} s") from None
        written = complaint if status else output
        written.seek(0)
        text = written.read().decode(errors="replace")
    if status:
        last_words = text.strip().rpartition("\n")[2][:300]
        raise Unavailable(f"{command[0]} ended with {status}: {last_words}".removesuffix(": "))
    return text


def _kill(process: subprocess.Popen[bytes]) -> None:
    parent = psutil.Process(process.pid)
    for one in (parent, *parent.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            one.kill()
    process.wait()
