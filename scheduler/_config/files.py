"""Finds and reads configuration files, and remembers the line of each option in them."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from oslo_config import cfg, iniparser

from scheduler._model.input.documents import decoded
from scheduler.errors import InvalidConfig

PROJECT = "scheduler"
#: The usual places that hold no other program's files.
OWN_FOLDERS = (f"~/.{PROJECT}", f"/etc/{PROJECT}")

_SUFFIXES = {".conf", ".cnf", ".cfg", ".ini"}
_DESTINATIONS = {"OS_DEFAULT__TRANSPORT_URL", "OS_DATABASE__CONNECTION"}


class Assignment(NamedTuple):
    """An option as it is written, in a file or in the environment."""

    #: Its file and line, or its variable.
    place: str
    section: str
    name: str
    value: str
    file: Path | None = None

    def error(self, cause: str) -> InvalidConfig:
        # A line that lacks its = has part of the value in its name.
        return InvalidConfig(f"{self.place}: [{self.section}] {self.name.split()[0]}: {cause}")


class Configuration(cfg.ConfigOpts):
    """oslo.config would open the files itself, in the locale's encoding, and forget the lines."""

    def __init__(self) -> None:
        super().__init__()
        self._files: list[Path] = []
        #: In the order of precedence, so the last for an option counts.
        self.assignments: list[Assignment] = []

    def read(self, files: Iterable[Path]) -> None:
        self._files = list(files)
        try:
            self([], project=PROJECT, default_config_files=[], default_config_dirs=[])
        except cfg.Error as problem:
            raise InvalidConfig(f"configuration: {problem}") from None
        except SystemExit:
            raise InvalidConfig("configuration: a value in it cannot be used") from None
        self.set_override("config_file", [str(file).replace("$", "$$") for file in self._files])
        self.assignments += _environment()

    def _parse_config_files(self) -> Any:
        namespace = super()._parse_config_files()
        for file in self._files:
            sections: dict[str, dict[str, list[str]]] = {}
            for one in _assignments(file):
                sections.setdefault(one.section, {}).setdefault(one.name, []).append(one.value)
                self.assignments.append(one)
            namespace._add_parsed_config_file(str(file), sections, sections)
            namespace._parse_cli_opts_from_config_file(str(file), sections, sections)
        return namespace


def place_of(conf: cfg.ConfigOpts, section: str, name: str) -> str:
    """The start of an error about an option: where it is set, if it is."""
    assignments = conf.assignments if isinstance(conf, Configuration) else []
    places = [f"{one.place}: " for one in assignments if (one.section, one.name) == (section, name)]
    return "".join(places[-1:])


def usual_files() -> list[Path]:
    found = [*cfg.find_config_files(PROJECT), *cfg.find_config_dirs(PROJECT)]
    if not (files := expanded(dict.fromkeys(found))) and not os.environ.keys() & _DESTINATIONS:
        _refuse_unread_files()
    return files


def expanded(paths: Iterable[str]) -> list[Path]:
    """A directory stands for the `*.conf` in it, as it does for oslo.config."""
    files = []
    for path in (Path(path).expanduser() for path in paths):
        if not os.path.isdir(path):  # noqa: PTH112 - Path.is_dir raises if it may not look
            files.append(path)
            continue
        for file in _listed(path):
            if file.suffix == ".conf":
                files.append(file)
            elif file.suffix.lower() in _SUFFIXES and path.name == f"{PROJECT}.conf.d":
                raise InvalidConfig(f"{file}: is not read unless its name ends in .conf")
    return files


def _refuse_unread_files() -> None:
    """To oslo.config, a file that is misnamed, closed to this user or a dead link is no file."""
    for folder in filter(os.path.isdir, map(os.path.expanduser, OWN_FOLDERS)):
        for file in _listed(Path(folder)):
            if file.name == f"{PROJECT}.conf":
                _assignments(file)
            if file.suffix.lower() in _SUFFIXES:
                raise InvalidConfig(
                    f"{file}: is not read by default; name it with --config-file, or rename it "
                    f"{PROJECT}.conf"
                )


def _listed(folder: Path) -> list[Path]:
    try:
        return sorted(file for file in folder.iterdir() if not file.name.startswith("."))
    except OSError as problem:
        raise InvalidConfig(f"{folder}: {problem.strerror}") from None


def _assignments(file: Path) -> list[Assignment]:
    found = []

    class Parser(iniparser.BaseParser):
        section = ""

        def new_section(self, section: str) -> None:
            self.section = section if section == "DEFAULT" else section.lower()

        def assignment(self, key: str, value: list[str]) -> None:
            # This is called at the line after the value's last.
            place = f"{file}: line {self.lineno - len(value)}"
            if not self.section:
                raise InvalidConfig(f"{place}: needs a section above it, such as [DEFAULT]")
            found.append(Assignment(place, self.section, key, "\n".join(value), file))

    try:
        Parser().parse([*decoded(file.read_bytes()).split("\n"), ""])
    except OSError as problem:
        raise InvalidConfig(f"{file}: {problem.strerror}") from None
    except ValueError as problem:
        raise InvalidConfig(f"{file}: {problem}") from None
    except iniparser.ParseError as problem:
        # Its whole message quotes the line, which may hold a password.
        raise InvalidConfig(f"{file}:{problem.lineno}: {problem.msg}") from None
    return found


def _environment() -> list[Assignment]:
    """Variables like `OS_DATABASE__CONNECTION`. oslo.config reads only those in capitals."""
    found = []
    for variable, value in os.environ.items():
        section, _, name = variable.removeprefix("OS_").partition("__")
        if variable.startswith("OS_") and name.strip() and variable.isupper():
            section = section if section == "DEFAULT" else section.lower()
            found.append(Assignment(variable, section, name.lower(), value))
    return found
