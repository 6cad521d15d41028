"""What each family of calls is built on."""

import abc
from datetime import datetime, timedelta
from typing import Any

Json = dict[str, Any]
Duration = float | str | timedelta
Time = str | datetime | timedelta


class Caller(abc.ABC):
    @abc.abstractmethod
    def _call(self, method: str, /, **arguments: Any) -> Any: ...


def plain_time(time: object) -> object:
    if isinstance(time, timedelta):
        return f"{time.total_seconds():+f}"
    return time.isoformat() if isinstance(time, datetime) else time
