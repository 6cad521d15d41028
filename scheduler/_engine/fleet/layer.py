"""A mapping that can be overlaid: the overlay is a private snapshot, and copies nothing.

An overlay holds only the entries in which it differs from the layer below. Those are what it has
written itself, and the old value of whatever was written below it since.
"""

import copy
import weakref
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, TypeVar, overload

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")
D = TypeVar("D")


class Layer(Mapping[K, V]):
    """None stands for no entry."""

    __slots__ = ("__weakref__", "_above", "_below", "_count", "_edited", "own")
    # By identity, for the weak references to it.
    __eq__, __hash__ = object.__eq__, object.__hash__

    def __init__(self, below: "Layer[K, V] | None" = None) -> None:
        self.own: dict[K, V | None] = {}
        self._below = below
        self._count: int = 0 if below is None else below._count
        #: The keys whose values an overlay has copied, and so shares with nobody below.
        self._edited: set[K] = set()
        self._above: set[weakref.ref[Layer[K, V]]] = set()

    def overlay(self) -> "Layer[K, V]":
        """It costs this layer something only for as long as it is referred to."""
        overlay = Layer(self)
        self._above.add(weakref.ref(overlay, self._above.discard))
        return overlay

    def detached(self) -> "Layer[K, V]":
        """A whole copy, for keeping. An overlay would gather every key that came and went."""
        whole = Layer[K, V]()
        entries = self.own if self._below is None else self
        whole.own, whole._count = {key: copy.copy(v) for key, v in entries.items()}, self._count
        return whole

    @overload
    def get(self, key: K, /) -> V | None: ...

    @overload
    def get(self, key: K, default: D, /) -> V | D: ...

    def get(self, key: K, default: Any = None) -> Any:
        if self._below is None:
            return self.own.get(key, default)
        value = self.own[key] if key in self.own else self._below.get(key)
        return default if value is None else value

    def __getitem__(self, key: K) -> V:
        value: V | None = self.own[key] if self._below is None else self.get(key)
        if value is None:
            raise KeyError(key)
        return value

    def __contains__(self, key: Any) -> bool:
        return self.get(key) is not None

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[K]:
        if self._below is None:
            return iter(self.own)
        return filter(self.__contains__, dict.fromkeys(self._below) | self.own)

    def put(self, key: K, value: V | None) -> None:
        old = self.get(key)
        for above in self._overlays() if self._above else ():
            above.own.setdefault(key, old)
        self._count += (value is not None) - (old is not None)
        if self._below is not None:
            self._edited.discard(key)
        if value is (None if self._below is None else self._below.get(key)):
            self.own.pop(key, None)
        else:
            self.own[key] = value

    def editable(self, key: K) -> V:
        """The value, copied first if another layer can see it."""
        is_shared = self._below is not None and key not in self._edited
        if is_shared or (self._above and any(key not in one.own for one in self._overlays())):
            self.put(key, copy.copy(self[key]))
            if self._below is not None:
                self._edited.add(key)
        return self[key]

    def _overlays(self) -> list["Layer[K, V]"]:
        # The collector may take one out at any moment, even while a tuple is made of them.
        return [overlay for ref in self._above.copy() if (overlay := ref()) is not None]
