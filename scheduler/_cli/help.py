"""The list of commands, which cliff would give as one ragged column of nearly seventy."""

import difflib
import inspect

from scheduler._cli.commands import COMMANDS, TOPICS


def overview() -> str:
    """A line for each command of one word, and for each family of the others."""
    lines = []
    for topic, commands in TOPICS.items():
        lines.append(f"\n{topic}:")
        for first in dict.fromkeys(name.split()[0] for name in commands):
            verbs = ", ".join(name.partition(" ")[2] for name in _family(first))
            lines.append(f"  {first:12}{verbs or _summary(first)}")
    return "\n".join([*lines, "\nCOMMAND --help has more."])


def of_family(first: str) -> str:
    names = _family(first)
    return "\n".join(f"  {name:{max(map(len, names)) + 2}}{_summary(name)}" for name in names)


def way_out(argv: list[str]) -> str:
    """What to try in place of a command that does not exist."""
    family = _family(argv[0]) if argv else []
    typed = (" ".join(argv[:words]) for words in (3, 2, 1) if not family or 1 < words <= len(argv))
    for words in typed:
        if close := difflib.get_close_matches(words, family or COMMANDS, n=1, cutoff=0.8):
            return f"did you mean {close[0]!r}?"
    return f"there are {', '.join(map(repr, family))}" if family else "see --help"


def _family(first: str) -> list[str]:
    return [name for name in COMMANDS if name.split()[0] == first]


def _summary(name: str) -> str:
    return (inspect.getdoc(COMMANDS[name]) or "").removesuffix(".")
