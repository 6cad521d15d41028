"""Reads the configuration. Entry points do that once, and pass on plain values."""

import codecs
import contextlib
import functools
import os
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple

import platformdirs
from oslo_config import cfg, iniparser
from oslo_messaging import opts as messaging

from scheduler import options
from scheduler.errors import InvalidConfig
from scheduler.model.documents import load_document
from scheduler.model.parsing import suggest
from scheduler.model.settings import Settings

PROJECT = "scheduler"

# What follows the $ is most likely part of a password.
_BARE_DOLLAR = "a $ in a value names no option; write it as $$"
# They also hold the options of oslo's libraries, or of keystoneauth.
_SHARED_SECTIONS = ("DEFAULT", "database", "oslo_policy", "nova")

_Path = str | os.PathLike[str]
#: One file, several, or None for the usual places.
Files = _Path | Sequence[_Path] | None


class _Assignment(NamedTuple):
    #: Its file and line.
    place: str
    section: str
    name: str
    #: Each line of its value.
    lines: list[str]


def load(
    files: Files, register: Callable[[cfg.ConfigOpts], None] = lambda _: None
) -> cfg.ConfigOpts:
    """Read `files` and the environment, and check every value. `register` adds more options."""
    if isinstance(files, str | os.PathLike):
        files = [files]
    named = [os.fspath(file) for file in files or ()]
    conf = cfg.ConfigOpts()
    for group, group_options in options.list_opts():
        conf.register_opts(group_options, group)
    register(conf)
    # oslo.messaging's own default is a broker on localhost. Here, unset means no broker.
    conf.register_opts([o for o in dict(messaging.list_opts())[None] if o.name == "transport_url"])
    conf.set_default("transport_url", None)
    try:
        conf(
            [f"--config-file={file}" for file in named],
            project=PROJECT,
            default_config_files=None if files is None else [],
            default_config_dirs=None if files is None else [],
        )
        for file in conf.config_file:
            _refuse_misreadings(file)
            _warn_of_slips(file)
        for section, name in _own_options():
            _check_value(conf, section, name)
    except cfg.ConfigFileParseError as problem:
        _check_encoding(problem.config_file)
        # oslo.config quotes the line, which may hold a password.
        raise InvalidConfig(str(problem).rpartition(": ")[0]) from None
    except cfg.NoSuchOptError:
        raise InvalidConfig(f"configuration: {_BARE_DOLLAR}") from None
    except (cfg.Error, OSError, UnicodeError) as problem:
        for file in cfg.find_config_files(PROJECT) if files is None else named:
            _check_encoding(file)
        raise InvalidConfig(f"configuration: {problem}") from None
    except SystemExit:
        raise InvalidConfig("configuration: a value in it cannot be used") from None
    return conf


def _own_options() -> list[tuple[str, str]]:
    named = [(group or "DEFAULT", o.dest) for group, opts in options.list_opts() for o in opts]
    return [*named, ("DEFAULT", "transport_url")]


def _check_value(conf: cfg.ConfigOpts, section: str, name: str) -> None:
    """oslo.config converts a value only when it is first read."""
    try:
        (conf if section == "DEFAULT" else conf[section])[name]
    except (cfg.ConfigFileValueError, cfg.NoSuchOptError) as problem:
        lines = [line for file in conf.config_file for line in _assignments(file)]
        places = [f"{one.place}: " for one in lines if (one.section, one.name) == (section, name)]
        raise InvalidConfig(f"{''.join(places[-1:])}{_bad(section, name, problem)}") from None
    except cfg.ConfigSourceValueError as problem:
        raise InvalidConfig(_bad(section, name, problem)) from None


def _bad(section: str, name: str, problem: Exception) -> str:
    is_dollar = isinstance(problem, cfg.NoSuchOptError)
    cause = _BARE_DOLLAR if is_dollar else str(problem).rpartition("is not valid: ")[2]
    return f"[{section}] {name}: {cause}"


def _refuse_misreadings(file: str) -> None:
    """oslo.config takes each of these in silence, which could select another, empty ledger."""
    own = _own_options()
    for place, section, key, lines in _assignments(file):
        name, *rest = key.split()
        if (section, name) not in own:
            continue
        if rest:
            cause = "needs an = after its name"
        elif any(re.match(r"\w+\s*=|\[.*\]$", line) for line in lines[1:]):
            cause = "a line below is indented, and so would be part of its value"
        elif name != "script" and any(re.search(r"(^|\s)#", line) for line in lines):
            cause = "a comment needs a line of its own, and no indent"
        else:
            continue
        raise InvalidConfig(f"{place}: [{section}] {name}: {cause}")


def _warn_of_slips(file: str) -> None:
    """Only a warning, because the file may be shared with other programs, or a later release."""
    own, seen = _own_options(), set()
    repeatable = {o.dest for _, opts in options.list_opts() for o in opts if o.multi}
    for place, section, name, _ in _assignments(file):
        if (section, name) in own:
            if (section, name) in seen and name not in repeatable:
                _warn_once(f"{place}: [{section}] {name} is repeated, and the last one counts")
            seen.add((section, name))
        elif (hint := _slip(section, name)) is not None:
            _warn_once(f"{place}: ignoring [{section}] {name}{hint}")


def _slip(section: str, name: str) -> str | None:
    """What was meant, which may be unknown; or None if it is likely another library's option."""
    own = _own_options()
    homes = [home for home, option in own if option == name]
    neighbours = [option for home, option in own if home == section]
    misplaced = "; it belongs in " + " or ".join(f"[{home}]" for home in homes) if homes else ""
    if not neighbours:
        return misplaced if suggest(section, homes, 0.85) else None
    if section not in _SHARED_SECTIONS:
        return misplaced or suggest(name, neighbours)
    # keystoneauth's plugins may have an option of any name.
    return (section != "nova" and misplaced) or suggest(name, neighbours, 0.8) or None


def _assignments(file: str) -> list[_Assignment]:
    found = []

    class Parser(iniparser.BaseParser):
        def new_section(self, section: str) -> None:
            self.section = section if section == "DEFAULT" else section.lower()

        def assignment(self, key: str, value: list[str]) -> None:
            # This is called at the line after the value's last.
            place = f"{file}: line {self.lineno - len(value)}"
            found.append(_Assignment(place, self.section, key, value))

    Parser().parse([*Path(file).expanduser().read_text().split("\n"), ""])
    return found


def _check_encoding(file: str) -> None:
    """oslo.config opens the file itself, and its own error would not name this cause."""
    with contextlib.suppress(OSError):
        content = Path(file).expanduser().read_bytes()
        for number, line in enumerate(content.splitlines(), 1):
            if line.startswith(codecs.BOM_UTF8) or line != line.decode(errors="ignore").encode():
                raise InvalidConfig(
                    f"{file}: line {number}: save it as UTF-8, without a byte-order mark"
                ) from None


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=1)


def override(conf: cfg.ConfigOpts, group: str, values: Mapping[str, Any]) -> None:
    """Set options from keyword arguments."""
    for name, value in values.items():
        if name not in list(conf[group]):
            raise InvalidConfig(f"[{group}] has no option {name!r}{suggest(name, conf[group])}")
        try:
            conf.set_override(name, value, group)
        except (ValueError, TypeError, AttributeError) as problem:
            raise InvalidConfig(f"[{group}] {name}: {problem}") from None


def settings(conf: cfg.ConfigOpts) -> Settings:
    return Settings(**{field.name: conf.scheduler[field.name] for field in fields(Settings)})


def path_of(conf: cfg.ConfigOpts, name: str) -> Path:
    """The file that an option names. A relative path starts at the configuration file."""
    return _beside(conf, name) or Path(name)


def _beside(conf: cfg.ConfigOpts, name: str) -> Path | None:
    paths = (Path(file).expanduser().parent / name for file in reversed(conf.config_file))
    return next((path for path in paths if path.exists()), None)


def access_rules(conf: cfg.ConfigOpts) -> dict[str, str]:
    """The oslo.policy rules that the operator has replaced."""
    named = conf.oslo_policy.policy_file
    path = path_of(conf, named) if named else _beside(conf, "policy.yaml")
    if not path:
        return {}
    try:
        rules = load_document(path.read_bytes()) or {}
    except (OSError, ValueError) as problem:
        cause = problem.strerror if isinstance(problem, OSError) else problem
        raise InvalidConfig(f"[oslo_policy] policy_file: {path}: {cause}") from None
    if not (isinstance(rules, dict) and all(isinstance(rule, str) for rule in rules.values())):
        raise InvalidConfig(f"[oslo_policy] policy_file: {path}: must map names to rules, as text")
    return rules


def ledger_url(conf: cfg.ConfigOpts) -> str:
    if conf.database.connection:
        return str(conf.database.connection)
    try:
        folder = platformdirs.user_state_path("aggregate-scheduler", ensure_exists=True)
    except OSError as problem:
        raise InvalidConfig(
            f"set [database] connection, for there is no state directory: {problem}"
        ) from None
    return f"sqlite:///{folder / 'ledger.db'}"
