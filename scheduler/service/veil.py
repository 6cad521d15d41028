"""Takes the hosts out of an answer, for an end user who may not see them."""

from collections import Counter
from typing import Any

from scheduler.model.amounts import in_units, thousandths

FAULT = "one of its devices has failed or gone"

_DROPPED = {"host", "alternates", "offers", "vanished", "force_hosts", "ignore_hosts"}
# Other keys hold no hosts, or hold the user's own words, in which a `host` means something else.
_ENTERED = {"selections", "lease", "request"}


def without_hosts(answer: Any) -> Any:
    if isinstance(answer, list):
        return list(map(without_hosts, answer))
    if not isinstance(answer, dict):
        return answer
    veiled = {
        key: without_hosts(value) if key in _ENTERED else value
        for key, value in answer.items()
        if key not in _DROPPED
    }
    if "allocations" in veiled:
        totals = Counter[str]()
        for amounts in veiled.pop("allocations").values():
            totals.update({name: thousandths(amount) for name, amount in amounts.items()})
        veiled["amounts"] = in_units(totals)
    if "hosts" in veiled:
        veiled["host_count"] = len(veiled.pop("hosts"))
    if veiled.get("fault"):
        veiled["fault"] = FAULT
    return veiled
