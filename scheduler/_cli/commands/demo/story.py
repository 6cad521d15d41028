"""The demo's story. Every host, count and refusal that it prints is the service's own answer."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from scheduler._cli.commands.demo.stage import Stage
from scheduler._client import Client
from scheduler.errors import NoValidHost

_FLEET: dict[str, Any] = {
    "stacks": {
        "pack-gpus": {"filters": ["ComputeCapabilitiesFilter"], "weighers": {"GPUWeigher": -1.0}},
        "spread-cpus": {"filters": ["DifferentHostFilter"], "weighers": {"CPUWeigher": 1.0}},
    },
    "aggregates": {
        "gpu": {"hosts": ["gpu-*"], "stack": "pack-gpus"},
        "general": {"hosts": ["cpu-*"], "stack": "spread-cpus"},
    },
    "flavors": {
        "m1.small": {"vcpus": 1, "memory_mb": 128},
        "cg1.small": {
            "vcpus": 1,
            "memory_mb": 128,
            "extra_specs": {"gpus": "= 1", "gpu_arch": "s== fermi"},
        },
    },
}
_NODES = {
    "cpu-01": "cpu_arch:x86_64",
    "cpu-02": "cpu_arch:x86_64",
    "gpu-01": "gpu_arch:fermi, gpus:2",
    "gpu-02": "gpu_arch:fermi, gpus:1",
    "gpu-03": "gpu_arch:kepler, gpus:4",
}

Say = Callable[[str], None]


def tell(stage: Stage, say: Say) -> None:
    say(stage.open(_FLEET))
    client = stage.client

    say("\n1. Two aggregates, each with its own stack.")
    for name, aggregate in _FLEET["aggregates"].items():
        stack = _FLEET["stacks"][aggregate["stack"]]
        weighers = ", ".join(f"{w} {multiplier:+g}" for w, multiplier in stack["weighers"].items())
        say(f"   {name:8} {aggregate['stack']}: {', '.join(stack['filters'])}; {weighers}")

    say("\n2. Five nodes publish what they have.")
    for name, extra_specs in _NODES.items():
        stage.set_node(name, extra_specs)
    stage.wait_for("the nodes", lambda: set(_NODES) <= {h["name"] for h in client.list_hosts()})
    for name in _NODES:
        say(f"   {_describe(client, name)}")

    say("\n3. 'general' spreads its instances.")
    for name in ("web-1", "web-2"):
        say(f"   {_place(client, name, 'm1.small', 'general')}")

    say("\n4. 'gpu' packs: each instance wants one Fermi GPU, until there is none.")
    names = (f"train-{number}" for number in itertools.count(1))
    refused = _fill(client, names, say)

    say("\n5. gpu-02 gets a second GPU, and broadcasts its new count.")
    stage.set_node("gpu-02", "gpu_arch:fermi, gpus:2")
    stage.wait_for("the broadcast", lambda: client.get_host("gpu-02")["free"]["PGPU"])
    say(f"   {_describe(client, 'gpu-02')}")

    say("\n6. The request that was refused now gets another answer.")
    say(f"   {_place(client, refused, 'cg1.small', 'gpu')}")


def _describe(client: Client, name: str) -> str:
    host = client.get_host(name)
    capabilities = ", ".join(f"{key}={value}" for key, value in host["capabilities"].items())
    capabilities = capabilities.replace("gpus=", "free GPUs=")
    return f"{name} in {'/'.join(host['aggregates']):8} {capabilities}"


def _place(client: Client, name: str, flavor: str, aggregate: str) -> str:
    request = {"flavor": flavor, "aggregate": aggregate, "instances": [{"uuid": name}]}
    (selection,) = client.select_destinations(request)["selections"]
    client.confirm(name, selection["claim_id"])
    gpus = client.get_host(selection["host"])["capabilities"].get("gpus")
    return f"{name} -> {selection['host']}" + (
        "" if gpus is None else f" (GPUs left there: {gpus})"
    )


def _fill(client: Client, names: Iterator[str], say: Say) -> str:
    """Place GPU instances until one is refused, and return its name."""
    while True:
        name = next(names)
        try:
            say(f"   {_place(client, name, 'cg1.small', 'gpu')}")
        except NoValidHost as refusal:
            say(f"   {name} is refused: {refusal}")
            return name
