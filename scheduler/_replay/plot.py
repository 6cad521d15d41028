"""Draws how much each stack had allocated as the requests came in."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from scheduler._extras import needed_by
from scheduler._replay.filling import Run
from scheduler.errors import InvalidRequest

# Below this much demand every stack places everything, and the lines coincide.
_FROM_PERCENT = 75


class Plot:
    """Made before the runs, so that a mistake does not wait for the end of them."""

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
