"""Says what to install when a feature's libraries are missing."""

import contextlib
import sys
from collections.abc import Iterator

from scheduler.errors import InvalidConfig


@contextlib.contextmanager
def needed_by(feature: str, extra: str) -> Iterator[None]:
    """Wrap the imports of a feature whose libraries are in an extra."""
    try:
        yield
    except ImportError as problem:
        library = (problem.name or "a library").partition(".")[0]
        raise InvalidConfig(
            f"{feature} needs {library}, which the extra [{extra}] installs: "
            f"in a clone, run {sys.executable} -m pip install '.[{extra}]'"
        ) from None
