"""Asks a fleet for more GPUs than it has, with no departures, and sees how many it gives out.

This is the method of Weng et al. (USENIX ATC 2023). Real traces seldom fill their fleet, and until
it is full every stack does equally well.
"""

import random
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from scheduler._engine.choosing.routes import check_aggregate
from scheduler._extras import needed_by
from scheduler._model.amounts import PGPU, thousandths
from scheduler._model.input.limits import check_arguments
from scheduler._model.input.parsing import parse, suggest
from scheduler._model.policy import Fleet, Policy
from scheduler._model.request import Request
from scheduler._replay.request_traces import Json, Trace, error_at
from scheduler._simulation import Simulation
from scheduler.errors import HintNotHonored, InvalidPolicy, InvalidRequest, NoValidHost

#: A fleet, and a context that adds its file and line to an error.
FleetSource = tuple[Json, AbstractContextManager[None]]

# Below this much demand every stack places everything, and the lines coincide.
_FROM_PERCENT = 75


@dataclass(slots=True)
class Run:
    stack: str
    seed: int
    refused: int = 0
    #: After each request, what had been asked for and what allocated, in percent of capacity.
    curve: list[tuple[float, float]] = field(default_factory=list)

    @property
    def allocated(self) -> float:
        return self.curve[-1][1]


class PackingExperiment:
    """The fleet files are applied in turn. `options` are those of `[scheduler]`."""

    def __init__(
        self, fleets: Sequence[FleetSource], trace: Trace, options: Mapping[str, Any]
    ) -> None:
        self._options = options
        with Simulation(**options) as simulation:
            for fleet, locate_errors in fleets:
                with locate_errors:
                    simulation.apply(fleet)
            self._fleet = simulation.export()
            hosts = [host for host in simulation.list_hosts() if not host["disabled"]]
        self._policy = Policy().updated(parse(Fleet, self._fleet, InvalidPolicy), ())
        self._capacity = sum(thousandths(host["free"].get(PGPU, 0)) for host in hosts)
        sized = [(raw, self._gpus(raw, where)) for where, raw in trace.items()]
        self._trace = [(_without_ids(request), gpus) for request, gpus in sized]
        if not self._capacity:
            raise InvalidRequest(f"the fleet has no free {PGPU} to fill")
        if not any(gpus for _, gpus in self._trace):
            raise InvalidRequest(f"the trace asks for no {PGPU}")

    def check_stack(self, name: str) -> None:
        if name not in (known := self._policy.stack_names):
            raise InvalidRequest(f"no stack is named {name!r}{suggest(name, known)}")

    def run(self, stack: str, seed: int, demand: float, progress: Callable[[float], None]) -> Run:
        """Go on until `demand` percent of capacity has been asked for."""
        chance, run = random.Random(seed), Run(stack, seed)
        waiting = chance.sample(self._trace, len(self._trace))
        asked = allocated = 0
        with Simulation(self._fleet, seed=seed, **self._options) as simulation:
            for name in self._policy.governing:
                simulation.update_aggregate(name, {"stack": stack})
            while asked * 100 < demand * self._capacity:
                request, gpus = waiting.pop() if waiting else chance.choice(self._trace)
                asked += gpus
                try:
                    simulation.select_destinations(request)
                    allocated += gpus
                except (NoValidHost, HintNotHonored):
                    run.refused += 1
                run.curve.append((asked * 100 / self._capacity, allocated * 100 / self._capacity))
                progress(min(1, run.curve[-1][0] / demand))
        return run

    def _gpus(self, raw: Json, where: str) -> int:
        try:
            check_arguments({"request": raw})
            request = parse(Request, raw, InvalidRequest).identified()
            if request.aggregate:
                check_aggregate(self._policy, request.aggregate, "request.aggregate")
            instances = request.resolve(
                self._policy.flavors,
                self._options["countable_capabilities"],
                self._policy.pci_aliases,
            )
        except InvalidRequest as problem:
            raise error_at(where)(str(problem)) from None
        return sum(instance.demand.get(PGPU, 0) for instance in instances)


def _without_ids(request: Json) -> Json:
    """Without its ids, a request that is drawn again is no repeat."""
    members = request.get("instances")
    return (
        request | {"instances": [one | {"uuid": None} for one in members]} if members else request
    )


class Plot:
    """Draws how much each stack had allocated as the requests came in.

    It is made before the runs, so that a mistake does not wait for the end of them.
    """

    def __init__(self, path: str) -> None:
        with needed_by("--plot", "plot"):
            from matplotlib.figure import Figure
        self._path = Path(path)
        self._figure = Figure(figsize=(7, 4.5), layout="constrained")
        kinds = self._figure.canvas.get_supported_filetypes()
        if self._path.suffix[1:].lower() not in kinds:
            raise InvalidRequest(f"--plot: {path} must end in .png, .svg, .pdf or the like")
        if not self._path.parent.is_dir():
            raise InvalidRequest(f"--plot: there is no folder {self._path.parent}")

    def save(self, runs: Sequence[Run], demand: float) -> None:
        """A line for each stack's mean, in a band from its worst seed to its best."""
        axes = self._figure.subplots()
        asked = np.linspace(_FROM_PERCENT if demand >= 100 else 0, demand, 200)
        stacks = list(dict.fromkeys(run.stack for run in runs))
        for stack in stacks:
            curves = (np.array([(0, 0), *run.curve]).T for run in runs if run.stack == stack)
            allocated = np.array([np.interp(asked, *curve) for curve in curves])
            axes.plot(asked, allocated.mean(axis=0))
            axes.fill_between(asked, allocated.min(axis=0), allocated.max(axis=0), alpha=0.2)
        axes.set_xlabel("GPUs asked for (% of capacity)")
        axes.set_ylabel("GPUs allocated (% of capacity)")
        axes.grid(alpha=0.3)
        # As a line's own label, a name that starts with _ would be left out.
        axes.legend(axes.lines, [stack.replace("$", r"\$") for stack in stacks])
        self._figure.savefig(self._path, dpi=120)
