"""What each family of calls is built on."""

import abc
from typing import Any

Json = dict[str, Any]


class Caller(abc.ABC):
    @abc.abstractmethod
    def _call(self, method: str, /, **arguments: Any) -> Any: ...
