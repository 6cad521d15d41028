"""Copies OpenNebula's hosts and clusters into the ledger."""

import contextlib
import functools

from oslo_log import log

from scheduler.client import Client, Json
from scheduler.errors import NotFound
from scheduler.integrations import mirroring
from scheduler.integrations.opennebula.amounts import allocations_of, report_of
from scheduler.integrations.opennebula.cloud import Cloud
from scheduler.integrations.opennebula.objects import Host

LOG = log.getLogger(__name__)


class Mirror:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._hosts: dict[str, Json] = {}
        self._sent: dict[str, Json] = {}
        self._complain = functools.cache(lambda complaint: LOG.warning("%s", complaint))

    def copy(self, cloud: Cloud, state: Json) -> bool:
        """`state` is from before the cloud was read. Returns whether any host has changed."""
        # First, or a new host could be outside its cluster's policy.
        for warning in self._client.mirror_aggregates(_aggregates(cloud))["warnings"]:
            self._complain(f"Mirroring clusters: {warning}")
        claims = state["claims"]
        for name in claims.keys() - cloud.hosts.keys():
            with contextlib.suppress(NotFound):
                self._client.delete_host(name, release_claims=True)
                LOG.info("Host %s has gone from OpenNebula, and is deleted", name)
        hosts = {name: _described(host, cloud) for name, host in cloud.hosts.items()}
        readings = {name: one | {"known_claims": claims.get(name)} for name, one in hosts.items()}
        news = [one for name, one in readings.items() if one != self._sent.get(name)]
        for start in range(0, len(news), mirroring.BATCH):
            batch = news[start : start + mirroring.BATCH]
            for name in mirroring.submit(self._client, batch, state["revision"], self._complain):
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
