"""The request for a job's VMs: one for each of its nodes."""

from collections.abc import Mapping

import os_traits
from oslo_config import cfg

from scheduler._client import Json
from scheduler._integrations.slurm.controller import Run, Share


def request_for(
    run: Run, shares: Mapping[str, Share], address: str, options: cfg.ConfigOpts.GroupAttr
) -> Json:
    return {
        "instances": [
            {
                "uuid": f"{run.lease_id}:{node}",
                "flavor": _flavor(run, share, options),
                "properties": {"slurmctld": address},
            }
            for node, share in shares.items()
        ],
    }


def address_in(lease: Json) -> str | None:
    """That of the slurmctld whose hook made the lease, if the lease has it."""
    address: str | None = lease["request"]["instances"][0].get("properties", {}).get("slurmctld")
    return address


def node_of(instance: str) -> str:
    return instance.partition(":")[2]


def _flavor(run: Run, share: Share, options: cfg.ConfigOpts.GroupAttr) -> Json:
    specs: Json = {"gpus": share.gpus[""]} if share.gpus[""] else {}
    for number, kind in enumerate(filter(None, share.gpus.elements()), 1):
        usual = os_traits.normalize_name(f"GPU {kind}")
        specs[f"resources{number}:PGPU"] = 1
        specs[f"trait{number}:{options.gpu_traits.get(kind, usual)}"] = "required"
        specs["group_policy"] = "none"
    return {
        "name": f"slurm-{run.partition}",
        "vcpus": share.cpus,
        "memory_mb": share.memory_mb or share.cpus * options.memory_mb_per_cpu,
        "extra_specs": specs,
    }
