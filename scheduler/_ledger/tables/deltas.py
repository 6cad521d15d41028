"""The difference between two JSON values, in about the size of what differs.

A delta is one of:

    {"value": VALUE}                          replaces the value
    {"keys": {KEY: DELTA}, "dropped": [KEY]}  changes a mapping
    {"items": [[START, STOP] or [VALUE]]}     makes a list of slices of the old one, and new items

The order of a mapping's keys is not kept.
"""

from typing import Any

Delta = dict[str, Any]


def is_same(old: Any, new: Any) -> bool:
    """Python's equality alone would take 1, 1.0 and true for one value."""
    return bool(old == new) and repr(old) == repr(new)


def delta_between(old: Any, new: Any) -> Delta:
    if isinstance(old, dict) and isinstance(new, dict):
        changed = {
            key: delta_between(old.get(key), value)
            for key, value in new.items()
            if key not in old or not is_same(old[key], value)
        }
        return {"keys": changed, "dropped": [key for key in old if key not in new]}
    if isinstance(old, list) and isinstance(new, list):
        return {"items": _pieces(old, new)}
    return {"value": new}


def patched(old: Any, delta: Delta) -> Any:
    """The mappings of `old` are changed in place."""
    if "keys" in delta:
        for key in delta["dropped"]:
            del old[key]
        for key, inner in delta["keys"].items():
            old[key] = patched(old.get(key), inner)
        return old
    if "items" in delta:
        new = []
        for piece in delta["items"]:
            new += old[slice(*piece)] if piece[1:] else piece
        return new
    return delta["value"]


def _pieces(old: list[Any], new: list[Any]) -> list[list[Any]]:
    """In one pass. difflib's time is quadratic when many items come or go."""
    texts = list(map(repr, old))
    places = {text: place for place, text in reversed(list(enumerate(texts)))}
    pieces: list[list[Any]] = []
    for item in new:
        text, last = repr(item), pieces[-1] if pieces else []
        if last[1:] and texts[last[1] : last[1] + 1] == [text]:
            last[1] += 1
        elif text in places:
            pieces.append([places[text], places[text] + 1])
        else:
            pieces.append([item])
    return pieces
