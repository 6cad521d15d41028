"""What the agent keeps on the node, as JSON files in one folder."""

import contextlib
import fcntl
import json
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar
from urllib.parse import quote

import platformdirs
from pydantic import BaseModel

from scheduler._model.input.parsing import parse
from scheduler.errors import InvalidConfig

V = TypeVar("V", bound=BaseModel)


class StateDirectory:
    """Its methods raise InvalidConfig, with the file and the cause."""

    def __init__(self, folder: str | None, read_only: bool = False) -> None:
        default = platformdirs.user_state_path("aggregate-scheduler") / "agent"
        self._folder = Path(folder) if folder else default
        self._read_only = read_only

    def path(self, name: str) -> Path:
        return self._folder / f"{quote(name, safe='')}.json"

    def read(self, name: str, kind: type[V]) -> V:
        """A file that is not there reads as empty."""
        path = self.path(name)

        def damaged(cause: object) -> InvalidConfig:
            return InvalidConfig(f"{path} is damaged; mend or remove it: {cause}")

        try:
            return parse(kind, json.loads(path.read_bytes()), damaged)
        except (FileNotFoundError, NotADirectoryError):
            return kind()
        except OSError as problem:
            raise InvalidConfig(f"cannot read {path}: {problem.strerror}") from None
        except ValueError as problem:
            raise damaged(problem) from None

    def write(self, name: str, value: BaseModel) -> None:
        if self._read_only:
            return
        path, draft = self.path(name), self._folder / f".{uuid.uuid4().hex}"
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with draft.open("w", encoding="utf-8") as file:
                # An operator may write as root, and the agent must still read it.
                os.fchmod(file.fileno(), 0o644)
                file.write(value.model_dump_json(exclude_defaults=True, indent=2))
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        except OSError as problem:
            with contextlib.suppress(OSError):
                draft.unlink()
            raise InvalidConfig(
                f"cannot write {path}: {problem.strerror}; see [agent] state_dir"
            ) from None

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other processes from writing between a read and a write."""
        with contextlib.ExitStack() as held:
            # With no folder there is nothing to lose, and reading or writing says what is wrong.
            with contextlib.suppress(OSError):
                folder = os.open(self._folder, os.O_RDONLY)
                held.callback(os.close, folder)
                fcntl.flock(folder, fcntl.LOCK_EX)
            yield
