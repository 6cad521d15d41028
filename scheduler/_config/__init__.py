"""Reads the configuration. Entry points do that once, and pass on plain values."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import platformdirs
from oslo_config import cfg
from oslo_messaging import opts as messaging

from scheduler._config import options, slips
from scheduler._model.input.documents import load_document
from scheduler._model.input.parsing import suggest
from scheduler._model.settings import Settings
from scheduler.errors import InvalidConfig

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
            slips.refuse_misreadings(file)
            slips.warn_of_slips(file)
        for section, name in slips.own_options():
            slips.check_value(conf, section, name)
    except cfg.ConfigFileParseError as problem:
        slips.check_encoding(problem.config_file)
        # oslo.config quotes the line, which may hold a password.
        raise InvalidConfig(str(problem).rpartition(": ")[0]) from None
    except cfg.NoSuchOptError:
        raise InvalidConfig(f"configuration: {slips.BARE_DOLLAR}") from None
    except (cfg.Error, OSError, UnicodeError) as problem:
        for file in cfg.find_config_files(PROJECT) if files is None else named:
            slips.check_encoding(file)
        raise InvalidConfig(f"configuration: {problem}") from None
    except SystemExit:
        raise InvalidConfig("configuration: a value in it cannot be used") from None
    return conf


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
