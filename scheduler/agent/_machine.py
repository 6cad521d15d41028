"""Describes this machine as a host report: what is configured, and what its probes find."""

import json
import socket
import time
from collections.abc import Collection
from typing import Any

from oslo_config import cfg

from scheduler._model.input.limits import MAX_REPORT_SIZE
from scheduler._model.report import Inventory, parse_broadcast
from scheduler.agent import _usage
from scheduler.agent._fragment import Allocations, Fragment, Instances
from scheduler.agent._loading import load_probes
from scheduler.agent._probe import Node, Warnings
from scheduler.agent._state import State
from scheduler.agent._sysfs import Sysfs
from scheduler.agent._tree import Tree
from scheduler.agent._watch import Watch, cause_of
from scheduler.agent._whereabouts import Whereabouts
from scheduler.errors import InvalidConfig, InvalidRequest

# Nearly every look ends within this. A slower one is picked up the next time.
_GLANCE_S = 0.25


class Machine:
    """For one thread at a time."""

    def __init__(
        self, conf: cfg.ConfigOpts, predecessor: "Machine | None" = None, read_only: bool = False
    ) -> None:
        options = conf.agent
        self.name: str = options.host or socket.gethostname()
        self._timeout: float = options.probe_timeout
        self._warnings = Warnings()
        self._topology = dict(options.topology)
        self._countable = conf.scheduler.countable_capabilities
        self._capabilities = {**conf.instance_type_extra_specs, **options.instance_type_extra_specs}
        self._devices = {
            resource_class: _total(key, self._capabilities.pop(key))
            for key, resource_class in self._countable.items()
            if key in self._capabilities
        }
        if triples := [entry.split(":") for entry in options.supported_instances]:
            if any(len(triple) != 3 or not all(triple) for triple in triples):
                raise InvalidConfig("[agent] supported_instances: each must be like x86_64:kvm:hvm")
            self._capabilities["supported_instances"] = triples
        self._watches: list[Watch] = []
        try:
            parse_broadcast(self._written(self._configured(failed=())), self._countable)
        except InvalidRequest as problem:
            raise InvalidConfig(f"the [agent] options make a bad {problem}") from None

        state = State(options.state_dir, read_only)
        node = Node(self.name, options, Sysfs(options.sysfs_root), state, frozenset(self._devices))
        earlier = predecessor._watches if predecessor else []
        self._watches = [Watch(kind, probe, earlier) for kind, probe in load_probes(node)]
        # Only a look can tell that an option does not suit the hardware.
        cheap = [watch for watch in self._watches if watch.probe.is_cheap]
        _look_afresh(cheap)
        for watch in cheap:
            if isinstance(watch.outcome, InvalidConfig):
                raise watch.outcome

    def look(self) -> None:
        """Have every probe look now, and wait for them, though not past their timeout."""
        _look_afresh(self._watches)

    def glance(self) -> bool:
        """Start the looks that are due. Says whether every probe has answered or failed yet."""
        until = time.monotonic() + _GLANCE_S
        for watch in self._watches:
            watch.start(even_if_early=False)
        for watch in self._watches:
            watch.wait(until)
        return all(watch.outcome is not None for watch in self._watches)

    def take_stock(
        self,
        given: Instances | None = None,
        whereabouts: Whereabouts | None = None,
        is_hurried: bool = False,
    ) -> dict[str, Any]:
        """Make the report from the last looks. It logs and saves what is new in them."""
        tree, failed = self._assembled()
        listings: list[Instances] = []
        is_listing_whole = True
        for watch in self._watches:
            if watch not in failed:
                fragment = watch.fragment
                watch.note_success(fragment)
                listings += [] if fragment.instances is None else [fragment.instances]
                continue
            watch.note_failure(failed[watch])
            if watch.probe.lists_instances or watch.probe.last.instances is not None:
                # An unseen instance may hold anything. And an old or partial list would confirm
                # or orphan the wrong claims, where no list does neither.
                tree.root.fault, is_listing_whole = _why(watch, failed[watch]), False
            elif watch.probe.may_hold_back and not watch.has_worked:
                # Nothing says what it would have found in use, or broken.
                tree.root.fault = _why(watch, failed[watch])
        if failed:
            tree.capabilities["failed_probes"] = {w.name: cause for w, cause in failed.items()}
        tree.forward_faults()

        instances = self._add_instances(tree, listings, given or {}, whereabouts, is_hurried)
        self._warnings.begin_round()
        for doubt in tree.doubts:
            self._warnings.warn(doubt)
        is_listed = is_listing_whole and (listings or given is not None)
        return self._written(tree) | ({"instances": instances} if is_listed else {})

    def _add_instances(
        self,
        tree: Tree,
        listings: list[Instances],
        given: Instances,
        whereabouts: Whereabouts | None,
        is_hurried: bool,
    ) -> list[str]:
        """Returns the ids to list."""
        seen: dict[str, list[Allocations]] = {}
        for listing in given, *listings:
            for uuid, allocations in listing.items():
                seen.setdefault(uuid, []).append(allocations)
        awaited: set[str] = set()
        if whereabouts:
            # Allocations that are given are the claim's own.
            unsure = {u: s for u, s in seen.items() if not any(given.get(u, {}).values())}
            patience = _GLANCE_S if is_hurried else self._timeout
            claimed = whereabouts.claimed(self.name, unsure, patience)
            seen |= {u: [claimed[u], *s] for u, s in unsure.items() if u in claimed}
            # Listed before its claim is counted, an instance would hide a stranger's use.
            awaited = unsure.keys() - claimed.keys()
        _usage.add_instances(tree, self.name, seen)
        return sorted(seen.keys() - awaited)

    def _assembled(self) -> tuple[Tree, dict[Watch, str]]:
        """What the probes found, and why each of the others failed, whatever their order."""
        failed = {
            watch: cause_of(watch.outcome)
            for watch in self._watches
            if isinstance(watch.outcome, BaseException)
        }
        while True:
            tree = self._configured(failed)
            sound = [watch for watch in self._watches if watch not in failed]
            try:
                for suspect in sound:
                    tree.add(suspect.fragment)
                    self._check(tree, suspect.fragment)
                for watch, cause in failed.items():
                    tree.add_failed(watch.probe.last, _why(watch, cause))
                for suspect in sound:
                    tree.add_use(suspect.fragment)
            except (InvalidRequest, ValueError) as refusal:
                failed[suspect] = cause_of(refusal)
            else:
                return tree, failed

    def _configured(self, failed: Collection[Watch]) -> Tree:
        """A tree with the configured count of each device that no probe answers for."""
        probed: set[str | None] = set()
        for watch in self._watches:
            fragment = watch.probe.last if watch in failed else watch.fragment
            if watch in failed or fragment.children:
                probed.add(watch.probe.device_class)
            probed.update(name for _, part in fragment.walk() for name in part.inventory)
        tree = Tree()
        for resource_class, total in self._devices.items():
            if resource_class not in probed:
                tree.root.inventory[resource_class] = Inventory.model_construct(total=total)
        return tree

    def _check(self, tree: Tree, newest: Fragment) -> None:
        """Raises if the scheduler would refuse the whole report."""
        report = self._written(tree)
        # The other half is for what is added later, such as use and failed probes' providers.
        if len(json.dumps([report, *(newest.instances or ())])) > MAX_REPORT_SIZE // 2:
            raise ValueError("makes the report too large")
        parse_broadcast(report, self._countable)

    def _written(self, tree: Tree) -> dict[str, Any]:
        report = {"name": self.name, "topology": dict(self._topology)} | tree.written()
        return report | {"capabilities": tree.capabilities | self._capabilities}


def _why(watch: Watch, cause: str) -> str:
    return f"the probe {watch.name} failed: {cause}"


def _look_afresh(watches: list[Watch]) -> None:
    for watch in watches:
        watch.wait()  # a look that is under way began too early to count
        watch.start(even_if_early=True)
    for watch in watches:
        watch.wait()


def _total(key: str, value: object) -> int:
    text = str(value)
    if not text.isdecimal():
        raise InvalidConfig(
            f"instance_type_extra_specs: {key} must be a whole number, not {text!r}"
        )
    return int(text)
