"""The examples in the docs."""

import re

from tests.support.shapes import ROOT


def example(page, heading, language="python"):
    """The first code block in that language under a heading."""
    _, found, below = (ROOT / page).read_text().partition(f"# {heading}\n")
    assert found, f"{page} has no heading {heading!r}"
    return re.search(rf"```{language}\n(.*?)```", below, re.DOTALL)[1]
