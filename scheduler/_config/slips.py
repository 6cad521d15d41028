"""Finds the slips in a configuration file that oslo.config takes in silence, or words badly."""

import codecs
import contextlib
import functools
import re
import warnings
from pathlib import Path
from typing import NamedTuple

from oslo_config import cfg, iniparser

from scheduler._config import options
from scheduler._model.input.parsing import suggest
from scheduler.errors import InvalidConfig

# What follows the $ is most likely part of a password.
BARE_DOLLAR = "a $ in a value names no option; write it as $$"
# They also hold the options of oslo's libraries, or of keystoneauth.
_SHARED_SECTIONS = ("DEFAULT", "database", "oslo_policy", "nova")


class _Assignment(NamedTuple):
    #: Its file and line.
    place: str
    section: str
    name: str
    #: Each line of its value.
    lines: list[str]


def own_options() -> list[tuple[str, str]]:
    named = [(group or "DEFAULT", o.dest) for group, opts in options.list_opts() for o in opts]
    return [*named, ("DEFAULT", "transport_url")]


def check_value(conf: cfg.ConfigOpts, section: str, name: str) -> None:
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
    cause = BARE_DOLLAR if is_dollar else str(problem).rpartition("is not valid: ")[2]
    if found := re.fullmatch("(?:invalid literal for (int)|could not convert).*: ('.*')", cause):
        cause = f"must be a {'whole ' * bool(found[1])}number, not {found[2]}"
    return f"[{section}] {name}: {cause}"


def refuse_misreadings(file: str) -> None:
    """oslo.config takes each of these in silence, which could select another, empty ledger."""
    own = own_options()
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


def warn_of_slips(file: str) -> None:
    """Only a warning, because the file may be shared with other programs, or a later release."""
    own, seen = own_options(), set()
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
    own = own_options()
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


def check_encoding(file: str) -> None:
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
