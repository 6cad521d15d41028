"""Reads the configuration. Entry points do that once, and pass on plain values."""

import functools
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import platformdirs
from oslo_config import cfg
from oslo_messaging import opts as messaging

from scheduler import options
from scheduler.errors import InvalidConfig
from scheduler.model.documents import load_document
from scheduler.model.parsing import suggest
from scheduler.model.settings import Settings

PROJECT = "scheduler"

_Path = str | os.PathLike[str]
#: One file, several, or None for the usual places.
Files = _Path | Sequence[_Path] | None


def load(
    files: Files, register: Callable[[cfg.ConfigOpts], None] = lambda _: None
) -> cfg.ConfigOpts:
    """Read `files` and the environment, and check every value. `register` adds more options."""
    if isinstance(files, str | os.PathLike):
        files = [files]
    conf = cfg.ConfigOpts()
    for group, group_options in options.list_opts():
        conf.register_opts(group_options, group)
    register(conf)
    # oslo.messaging's own default is a broker on localhost. Here, unset means no broker.
    conf.register_opts([o for o in dict(messaging.list_opts())[None] if o.name == "transport_url"])
    conf.set_default("transport_url", None)
    try:
        conf(
            [f"--config-file={os.fspath(file)}" for file in files or ()],
            project=PROJECT,
            default_config_files=None if files is None else [],
            default_config_dirs=None if files is None else [],
        )
        for section, name in _own_options():
            _check_value(conf, section, name)
        for file in conf.config_file:
            _warn_of_slips(file)
    except cfg.ConfigFileParseError as problem:
        # oslo.config quotes the line, which may hold a password.
        raise InvalidConfig(str(problem).rpartition(": ")[0]) from None
    except cfg.NoSuchOptError:
        # What follows the $ is most likely part of a password.
        raise InvalidConfig(
            "configuration: a $ in a value names no option; write it as $$"
        ) from None
    except (cfg.Error, OSError, UnicodeError) as problem:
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
    except cfg.ConfigSourceValueError as problem:
        cause = str(problem).rpartition("is not valid: ")[2]
        raise InvalidConfig(f"[{section}] {name}: {cause}") from None


def _warn_of_slips(file: str) -> None:
    """Only a warning, because the file may be shared with other programs, or a later release."""
    sections: dict[str, dict[str, list[str]]] = {}
    cfg.ConfigParser(str(Path(file).expanduser()), sections).parse()
    own = _own_options()
    homes = {name: section for section, name in own}
    for section in {section for section, _ in own} & sections.keys():
        for name in sections[section]:
            if (section, name) in own:
                continue
            hint = f"; it belongs in [{homes[name]}]" if name in homes else suggest(name, homes)
            # The other sections also hold the options of oslo's libraries.
            if hint or section in ("scheduler", "agent"):
                _warn_once(f"{file}: ignoring [{section}] {name}{hint}")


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


def access_rules(conf: cfg.ConfigOpts) -> dict[str, str]:
    """The oslo.policy rules that the operator has replaced."""
    named = conf.oslo_policy.policy_file
    folders = [Path(file).expanduser().parent for file in reversed(conf.config_file)]
    paths = [folder / (named or "policy.yaml") for folder in folders]
    path = next((path for path in paths if path.exists()), named and Path(named))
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
