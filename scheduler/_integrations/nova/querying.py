"""Writes what a request takes, and from which providers, as a query."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from urllib.parse import quote

from scheduler._integrations.nova import settings as switches
from scheduler._integrations.nova.directory import CELL_KEY
from scheduler._integrations.nova.features import Features
from scheduler._integrations.nova.objects import RequestGroup, RequestSpec
from scheduler._integrations.nova.settings import Settings
from scheduler._integrations.nova.survey import Survey
from scheduler._model.amounts import ONE, Amounts
from scheduler._model.flavor import Flavor, counted_class
from scheduler._model.input.parsing import parse
from scheduler._model.isolation import TENANTS_KEY
from scheduler._model.query_syntax import SUFFIX
from scheduler.errors import InvalidRequest, NoValidHost

_Parameters = Iterator[tuple[str, str]]

_RESOURCES = re.compile(f"resources{SUFFIX}:(.*)", re.DOTALL)
_TRAIT = re.compile(f"trait({SUFFIX}):(.*)", re.DOTALL)
_OWNER = "OWNER_NOVA"


def query_of(spec: RequestSpec, survey: Survey, settings: Settings) -> str:
    return "&".join(
        f"{key}={quote(value, safe=':,!')}"
        for key, value in _Writer(spec, survey, settings).parameters()
    )


class _Writer:
    def __init__(self, spec: RequestSpec, survey: Survey, settings: Settings) -> None:
        self._spec, self._survey, self._settings = spec, survey, settings
        self._directory, self._features = survey.directory, Features(spec)

    def parameters(self) -> _Parameters:
        spec, level, traits = self._spec, self._spec.request_level_params, self._traits()
        for suffix, amounts in self._amounts().items():
            if any(amount % ONE for amount in amounts.values()):
                raise InvalidRequest(f"resources{suffix}: Placement cannot count a share")
            yield f"resources{suffix}", ",".join(f"{k}:{n // ONE}" for k, n in amounts.items())
        for suffix, terms in traits.items():
            yield from _listed(f"required{suffix}", terms)
        on_root = [*level.root_required, *self._features.root_traits(self._settings.prefilters)]
        yield from _listed("root_required", [*on_root, *_negated(level.root_forbidden)])
        yield from (("same_subtree", ",".join(suffixes)) for suffixes in level.same_subtree)
        if policy := spec.flavor.extra_specs.get("group_policy"):
            yield "group_policy", policy
        wanted, forbidden = self._aggregates({t for terms in traits.values() for t in terms})
        yield from self._member_of("", wanted, forbidden)
        for group in spec.requested_resources:
            yield from self._whereabouts(group)

    def _amounts(self) -> dict[str, Amounts]:
        """By suffix. A class that any group names replaces the flavor's own size of it."""
        spec, countable = self._spec, self._settings.countable
        specs: dict[str, object] = {
            key: text
            for key, text in spec.flavor.extra_specs.items()
            if _RESOURCES.match(key) or counted_class(key, countable)
        }
        specs |= {f"resources:{name}": n for name, n in self._features.resources().items()}
        for group in spec.requested_resources:
            specs |= {f"resources{group.requester_id}:{k}": n for k, n in group.resources.items()}
        sizes = spec.flavor.model_dump(exclude={"name"}) | {"extra_specs": specs}
        if spec.is_bfv:
            sizes["root_gb"] = 0
        if any(key.endswith(":PCPU") for key in specs):
            sizes["vcpus"] = 0
        try:
            groups = parse(Flavor, sizes, InvalidRequest).query(countable).groups
        except (InvalidRequest, ValueError) as problem:
            raise InvalidRequest(f"flavor.{problem}") from None
        return {suffix: group.amounts for suffix, group in groups.items()}

    def _traits(self) -> dict[str, set[str]]:
        traits: dict[str, set[str]] = defaultdict(set, {"": set(self._features.traits())})
        for key, text in self._spec.flavor.extra_specs.items():
            if found := _TRAIT.match(key):
                if text not in ("required", "forbidden"):
                    raise InvalidRequest(f"flavor.extra_specs.{key}: must be required or forbidden")
                traits[found[1]].add(found[2] if text == "required" else f"!{found[2]}")
        for group in self._spec.requested_resources:
            own = traits[group.requester_id]
            own.update(group.required_traits, _negated(group.forbidden_traits))
            own.update([_OWNER] if self._must_be_novas(group) else ())
        return traits

    def _must_be_novas(self, group: RequestGroup) -> bool:
        """Cyborg may offer the same class. Nova marks its own, once every node is new enough."""
        asked_by = group.requester_id.rpartition("-")[0]
        if all(one.request_id != asked_by for one in self._spec.pci_requests.requests):
            return False
        trees = filter(None, map(self._survey.trees.get, self._directory.nodes))
        return all(_OWNER in tree.root.traits for tree in trees)

    def _aggregates(self, traits: set[str]) -> tuple[list[Iterable[str]], set[str]]:
        """The host must be in one of each of the first, and in none of the second."""
        spec, prefilters = self._spec, self._settings.prefilters
        destination = spec.requested_destination
        wanted: list[Iterable[str]] = [some.split(",") for some in destination.aggregates]
        forbidden, tenants = set(destination.forbidden_aggregates), []
        may_leave_its_cell = destination.allow_cross_cell_move and destination.host
        for uuid, _, _, metadata in self._directory.aggregates:
            if spec.project_id in (v for k, v in metadata.items() if k.startswith(TENANTS_KEY)):
                tenants.append(uuid)
            keys = {k for k, v in metadata.items() if k.startswith("trait:") and v == "required"}
            lacks_a_trait = any(key.removeprefix("trait:") not in traits for key in keys)
            if lacks_a_trait and switches.ISOLATED_AGGREGATES in prefilters:
                forbidden.add(uuid)
            is_elsewhere = spec.cell and (metadata.get(CELL_KEY) or spec.cell) != spec.cell
            if is_elsewhere and not may_leave_its_cell:
                forbidden.add(uuid)
        if switches.TENANT_AGGREGATES in prefilters:
            if tenants:
                wanted.append(tenants)
            elif switches.TENANTS_NEED_ONE in prefilters:
                raise NoValidHost(f"no aggregate has this project as a {TENANTS_KEY}")
        return wanted, forbidden

    def _whereabouts(self, group: RequestGroup) -> _Parameters:
        yield from self._member_of(group.requester_id, group.aggregates, group.forbidden_aggregates)
        if group.in_tree:
            trees = list(self._survey.trees.values())
            tree = next((tree for tree in trees if group.in_tree in tree.providers), None)
            if not tree:
                raise NoValidHost(f"group {group.requester_id} is bound to an unknown provider")
            yield f"in_tree{group.requester_id}", tree.name

    def _member_of(
        self, suffix: str, wanted: Iterable[Iterable[str]], forbidden: Iterable[str]
    ) -> _Parameters:
        for sign, uuids in (*(("", some) for some in wanted), ("!", forbidden)):
            if names := sorted(map(self._directory.name_of, uuids)):
                yield f"member_of{suffix}", f"{sign}in:{','.join(names)}"


def _listed(key: str, terms: Iterable[str]) -> _Parameters:
    if distinct := sorted(set(terms)):
        yield key, ",".join(distinct)


def _negated(traits: Iterable[str]) -> list[str]:
    return [f"!{trait}" for trait in traits]
