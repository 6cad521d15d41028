"""What the agent of an earlier release left in its `state_dir` still counts."""

import shutil
from pathlib import Path

import pytest

from tests.support.hardware import A, B


@pytest.mark.parametrize(
    "kept", sorted(Path(__file__).with_name("kept").iterdir()), ids=lambda path: path.name
)
def test_faults_slices_and_a_failed_probes_providers_are_remembered(node, kept):
    shutil.copytree(kept, node.state)
    node.plug("GPU-a", "17")
    host = node.start(instances_dir=node.folder / "gone")
    assert host["faults"][A] == "uncorrected ECC errors: 2"
    assert any(path.startswith(f"{B}/mig-") for path in host["faults"])
    assert list(host["capabilities"]["failed_probes"]) == ["directory"]
