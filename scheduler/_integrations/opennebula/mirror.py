"""Copies OpenNebula's hosts and clusters into the ledger."""

from scheduler._client import Client, Json
from scheduler._integrations import mirroring
from scheduler._integrations.opennebula.amounts import allocations_of, report_of
from scheduler._integrations.opennebula.cloud import Cloud
from scheduler._integrations.opennebula.objects import Host


class Mirror:
    def __init__(self, client: Client) -> None:
        self._scribe = mirroring.Scribe(client, "OpenNebula")
        self._hosts: dict[str, Json] = {}
        self._sent: dict[str, Json] = {}

    def copy(self, cloud: Cloud, state: Json) -> bool:
        """`state` is from before the cloud was read. Returns whether any host has changed."""
        # First, or a new host could be outside its cluster's policy.
        self._scribe.write_aggregates(_aggregates(cloud))
        claims = state["claims"]
        self._scribe.delete_hosts(claims.keys() - cloud.hosts.keys())
        hosts = {name: _described(host, cloud) for name, host in cloud.hosts.items()}
        readings = {name: one | {"known_claims": claims.get(name)} for name, one in hosts.items()}
        news = [one for name, one in readings.items() if one != self._sent.get(name)]
        for start in range(0, len(news), mirroring.BATCH):
            batch = news[start : start + mirroring.BATCH]
            for name in self._scribe.write_hosts(batch, state["revision"]):
                del readings[name]
        has_changed, self._hosts, self._sent = hosts != self._hosts, hosts, readings
        return has_changed


def _described(host: Host, cloud: Cloud) -> Json:
    vms = [cloud.vms[number] for number in sorted(host.vm_ids & cloud.vms.keys())]
    return {
        "report": report_of(host),
        "down": host.is_down,
        "disabled": host.disabled,
        "consumers": [{"id": vm.instance, "allocations": allocations_of(vm, host)} for vm in vms],
    }


def _aggregates(cloud: Cloud) -> Json:
    return {
        mirroring.aggregate_name(cluster.name, f"cluster-{number}"): {
            "hosts": [name for name, host in cloud.hosts.items() if host.cluster_id == number],
            "stack": mirroring.stack_name(cluster.text("TEMPLATE/SCHEDULER_STACK")),
        }
        for number, cluster in cloud.clusters.items()
    }
