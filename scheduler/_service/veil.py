"""Keeps hosts from an end user who may not see them: out of answers, and out of questions."""

import re
from collections import Counter
from typing import Any
from urllib.parse import unquote

from scheduler._model.amounts import in_units, thousandths
from scheduler._model.flavor import Flavor
from scheduler._model.request import Request

FAULT = "one of its devices has failed or gone"

_DROPPED = {"host", "alternates", "offers", "vanished", "force_hosts", "ignore_hosts"}
# Other keys hold no hosts, or hold the user's own words, in which a `host` means something else.
_ENTERED = {"selections", "lease", "request", "instances", "flavor"}
# Among specs: a provider's path, and the capabilities host, host_ip and hypervisor_hostname.
_OF_A_HOST = re.compile("in_tree.*|(capabilities:)?(host|host_ip|hypervisor_hostname)(:.*)?")


def names_hosts(request: Request) -> bool:
    """Whether it is placed or refused would tell if a name, or a part of one, exists."""
    flavors = request.flavor, *(member.flavor for member in request.instances or ())
    specs = (key for one in flavors if isinstance(one, Flavor) for key in one.extra_specs)
    return bool(
        request.force_hosts
        or request.ignore_hosts
        or _has_a_tree(request.query)
        or any(map(_OF_A_HOST.fullmatch, specs))
        # That hint is JSON, or the text of it, in which an escape could spell any name.
        or re.search(r"host|\\", str(request.hints.get("query")))
    )


def _has_a_tree(query: str | None) -> bool:
    return "in_tree" in unquote(query or "")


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
    if _has_a_tree(veiled.get("query")):
        del veiled["query"]
    if specs := veiled.get("extra_specs"):
        veiled["extra_specs"] = {k: v for k, v in specs.items() if not _OF_A_HOST.fullmatch(k)}
    if "hosts" in veiled:
        veiled["host_count"] = len(veiled.pop("hosts"))
    if veiled.get("fault"):
        veiled["fault"] = FAULT
    return veiled
