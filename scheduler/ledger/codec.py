"""Values as the JSON bodies of rows."""

from typing import Generic, TypeVar

from pydantic import TypeAdapter

T = TypeVar("T")


class Codec(Generic[T]):
    def __init__(self, kind: type[T]) -> None:
        self._adapter = TypeAdapter(kind)

    def encode(self, value: T) -> str:
        return self._adapter.dump_json(value, exclude_defaults=True).decode()

    def decode(self, body: str) -> T:
        # A later release may have stored more.
        return self._adapter.validate_json(body, extra="ignore")
