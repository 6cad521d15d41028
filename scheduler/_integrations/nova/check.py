"""Says what would change if the gateway served a cloud. It only reads, and needs no worker."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from oslo_config import cfg

from scheduler._client import Json
from scheduler._integrations.nova.cloud import Cloud
from scheduler._integrations.nova.mirror import MirrorWriter
from scheduler._integrations.nova.nodes import CELL_KEY, ZONE_KEY
from scheduler._integrations.nova.rpc_objects import RequestSpec
from scheduler._integrations.nova.settings import (
    ALL_WEIGHERS,
    ANY_UNREAD_HINT,
    MULTIPLIERS,
    WAIVERS,
    Prefilter,
)
from scheduler._integrations.nova.translation import check_honoured, request_of
from scheduler._model.input.parsing import without_nulls
from scheduler._model.stacks import FLAVORS, FLAVORS_KEY, ISOLATING, PROJECTS, TENANTS_KEY
from scheduler._simulation import Simulation
from scheduler.errors import InvalidPolicy, SchedulerError

# The compute API makes a NUMA topology for a flavor with any of these.
_NUMA_SPECS = re.compile(
    "(hw:numa_nodes|hw:mem_page_size|hw:pmem)=.+|hw:cpu_policy=(dedicated|mixed)"
    "|resources[^:]*:PCPU=0*[1-9].*"
)
_ISOLATING_KEYS = {TENANTS_KEY: PROJECTS, FLAVORS_KEY: FLAVORS}
_COUNTS_IO = ("IoOpsFilter", "AggregateIoOpsFilter")
_SUBSTITUTES = {
    "HypervisorVersionWeigher": {
        "plugin": "NumericCapabilityWeigher",
        "capability": "hypervisor_version",
    }
}


@dataclass
class Findings:
    fleet: Json = field(default_factory=dict)
    #: What works today, and would be refused or go unchecked.
    obstacles: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def check(conf: cfg.ConfigOpts) -> Findings:
    shared = ("countable_capabilities", "topology_levels", "plugin_modules")
    with Simulation(**{name: conf.scheduler[name] for name in shared}) as simulation:
        return _Check(Cloud(conf), simulation).run()


class _Check:
    """It mirrors the cloud into a simulation, and asks that for each flavor."""

    def __init__(self, cloud: Cloud, simulation: Simulation) -> None:
        self._cloud, self._simulation = cloud, simulation
        self._settings, self._options = cloud.settings, cloud.settings.filter_scheduler
        # Each flavor is asked for no project in particular.
        self._settings.prefilters -= {Prefilter.TENANT_AGGREGATES}
        self._found = Findings()

    def run(self) -> Findings:
        if not self._settings.has_nova_conf:
            cause = "[nova] config_files is not set, so Nova's defaults are assumed"
            self._found.obstacles.append(cause)
        # The stack that comes closest to nova.conf's.
        stacks = {"default": {"filters": list(self._filters()), "weighers": dict(self._weighers())}}
        self._simulation.apply({"stacks": stacks})
        self._review_options()
        MirrorWriter(self._cloud, self._simulation).load()
        flavors = filter(None, map(self._flavor, self._cloud.compute.flavors()))
        self._found.fleet = {
            "stacks": stacks,
            "aggregates": self._aggregates(),
            "flavors": {flavor.pop("name"): flavor for flavor in flavors},
        }
        return self._found

    def _filters(self) -> Iterator[Json | str]:
        for name in self._options["enabled_filters"]:
            # A copy of an isolating filter's options would outlive a change to nova.conf.
            if name in (*WAIVERS, *ISOLATING):
                continue
            given = self._settings.options_of(name)
            entry = {"name": name, **given} if given else name
            if problem := self._why_unusable({"filters": [entry]}):
                self._found.obstacles.append(f"left out: {problem}")
            else:
                yield entry

    def _weighers(self) -> Iterator[tuple[str, Json | float]]:
        names = [path.rpartition(".")[2] for path in self._options["weight_classes"]]
        for name in MULTIPLIERS if ALL_WEIGHERS in names else names:
            entry: Json | float = {}
            if name in MULTIPLIERS:
                entry = self._options[f"{MULTIPLIERS[name][0]}_weight_multiplier"]
                if name in _SUBSTITUTES:
                    entry = _SUBSTITUTES[name] | {"multiplier": entry}
            if not (problem := self._why_unusable({"weighers": {name: entry}})):
                yield name, entry
            elif entry != 0:
                self._found.notes.append(f"left out: {problem}")

    def _why_unusable(self, stack: Json) -> str | None:
        try:
            self._simulation.preview({"stacks": {"default": stack}})
        except InvalidPolicy as problem:
            return str(problem).removeprefix("stacks.default.")
        return None

    def _review_options(self) -> None:
        found, settings = self._found, self._settings
        for name, waiver in WAIVERS.items():
            if name in self._options["enabled_filters"] and waiver not in settings.waived:
                found.obstacles.append(
                    f"{name}: a server that needs it is refused, until [nova] waive has {waiver}"
                )
        if self._options["host_subset_size"] > 1:
            found.notes.append("left out: host_subset_size, since no two claims here can race")
        if ANY_UNREAD_HINT not in settings.waived:
            found.notes.append(
                "a server with a hint that nothing reads cannot move, nor be evacuated, until "
                f"[nova] waive has {ANY_UNREAD_HINT}"
            )
        for name in set(self._options["enabled_filters"]).intersection(_COUNTS_IO):
            found.obstacles.append(f"{name}: no API gives num_io_ops, so agents must report it")
        routed = Prefilter.ROUTED_NETWORKS
        if routed in settings.prefilters and "routed_networks" not in settings.waived:
            found.obstacles.append(
                f"every server with a network would be refused: routed_networks: {routed} is on"
            )

    def _aggregates(self) -> Json:
        aggregates = self._cloud.directory.mirrored_aggregates(self._cloud.trees)
        known = {stack["name"] for stack in self._simulation.list_stacks()}
        for name, entry in aggregates.items():
            entry["metadata"].pop(ZONE_KEY, None)  # the mirror makes the zones
            cell = entry["metadata"].get(CELL_KEY)
            if cell and not re.fullmatch("[0-9a-f-]{36}", cell):
                self._found.obstacles.append(f"aggregate {name!r}: {CELL_KEY} must be a UUID")
            for key, by in _ISOLATING_KEYS.items():
                is_set = any(own.startswith(key) for own in entry["metadata"])
                if is_set and by not in self._options["enabled_filters"]:
                    self._found.notes.append(
                        f"aggregate {name!r}: its {key} keeps others out, though Nova has {by} off"
                    )
            if entry["stack"] and entry["stack"] not in known:
                self._found.notes.append(
                    f"aggregate {name!r} names the stack {entry['stack']!r}: add it to the file"
                )
                entry["stack"] = None
        return {name: without_nulls(entry) for name, entry in aggregates.items()}

    def _flavor(self, listed: Json) -> Json | None:
        """As an entry of the fleet file, unless it would be refused."""
        flavor = {
            "name": listed["name"],
            "vcpus": listed["vcpus"],
            "memory_mb": listed["ram"],
            "root_gb": listed["disk"],
            "ephemeral_gb": listed["OS-FLV-EXT-DATA:ephemeral"],
            "swap": listed["swap"] or 0,
            "extra_specs": listed.get("extra_specs", {}),
        }
        settings, title = self._settings, f"flavor {flavor['name']!r}"
        try:
            check_honoured(spec := self._spec(flavor), settings)
            request = request_of(spec, ["check"], self._cloud)
            explained = self._simulation.explain(request, limit=1)
        except SchedulerError as problem:
            self._found.obstacles.append(f"{title} would be refused: {problem}")
            return None
        for key in flavor["extra_specs"].keys() & settings.countable.keys():
            self._found.notes.append(f"{title}: its spec {key} claims {settings.countable[key]}")
        if explained["refusal"]:
            self._found.notes.append(f"{title} fits no host now: {explained['refusal']}")
        try:
            self._simulation.preview({"flavors": {flavor["name"]: flavor}}, limit=0)
        except InvalidPolicy as problem:
            self._found.notes.append(f"{title} works through Nova, but not in a file: {problem}")
            return None
        return flavor

    def _spec(self, flavor: Json) -> RequestSpec:
        """As far as the compute API would fill it in from the flavor alone."""
        specs = flavor["extra_specs"]
        has_cells = any(_NUMA_SPECS.fullmatch(f"{key}={text}") for key, text in specs.items())
        is_uncounted = "pci_passthrough:alias" in specs and not self._options["pci_in_placement"]
        return RequestSpec.of(
            {
                "project_id": "check",
                "flavor": flavor,
                "numa_topology": {} if has_cells else None,
                "pci_requests": {"requests": [{}] if is_uncounted else []},
            }
        )
