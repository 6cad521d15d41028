"""Short ways to write trees of providers, and to compare what is taken from them."""

from scheduler import Simulation


def node(name, *children, traits=(), used=None, **inventory):
    provider = {"name": name, "inventory": inventory, "traits": list(traits), "used": used}
    return provider | {"children": list(children)}


def cards(count, first=0, traits=(), **rules):
    inventory = {"total": 1, **rules}
    return [node(f"gpu{n}", traits=traits, PGPU=inventory) for n in range(first, first + count)]


def gpu_host(name, sockets=2, gpus=4, vcpus=32, **rules):
    def numa(n):
        below = cards(gpus, n * gpus, **rules)
        return node(f"numa{n}", *below, traits=["HW_NUMA_ROOT"], VCPU=vcpus, MEMORY_MB=65536)

    return node(name, *map(numa, range(sockets)), DISK_GB=1000)


def pool(name, *aggregates, **details):
    return node(name, **details) | {"shares_with": list(aggregates)}


def fleet_of(*hosts, **rest):
    return Simulation({"hosts": list(hosts), **rest})


def taken(client, request=None, **keys):
    """The allocations of a request for one instance."""
    (selection,) = client.select_destinations((request or {}) | keys)["selections"]
    return selection["allocations"]


def as_set(candidates):
    return {
        frozenset((path, *pair) for path, amounts in one.items() for pair in amounts.items())
        for one in candidates
    }


def one_gpu_groups(count):
    return "&".join(f"resources{n}=PGPU:1" for n in range(count))


def gpus_by_node(allocations):
    nodes = [path.split("/")[1] for path, amounts in allocations.items() if "PGPU" in amounts]
    return sorted(nodes.count(name) for name in set(nodes))


def hard_to_pack():
    """Only even amounts, and every provider has an odd one, so the last unit is never reached."""
    amounts = range(20, 44, 2)
    providers = (node(f"p{n}", VCPU=total) for n, total in enumerate([59, 61, 61, 63, 63, 67]))
    return node("hard", *providers), "&".join(f"resources{n}=VCPU:{n}" for n in amounts)
