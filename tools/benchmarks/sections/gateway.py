"""The gateway beside nova-scheduler, both on one real Nova, Placement, MariaDB and RabbitMQ."""

import socket
import time
import uuid

import oslo_messaging
from oslo_config import cfg

from tests.support import servers
from tests.support.cloud import Cloud, write_config
from tests.support.nova.deployment import Nova, end
from tests.support.nova.messages import DATA, call_of
from tests.support.waiting import wait_until
from tools.benchmarks.bench import Bench, Skipped, Stopwatch, check
from tools.benchmarks.fake_nodes import multiply
from tools.benchmarks.results import Figure, percentile

_ROUNDS, _CALLS_IN_A_ROUND = 6, 10
_LONGEST_LOAD_S = 3600


def gateway(bench: Bench) -> None:
    """From the conductor's call to its reply, beside nova-scheduler"""
    if not (bench.options.peers / "bin" / "nova-scheduler").exists():
        raise Skipped(f"Nova and Placement are not installed in {bench.options.peers}")
    count = bench.scaled(bench.options.fake_hosts, least=10)
    rabbitmq, mariadb = map(bench.enter_context, (servers.RabbitMQ(), servers.MariaDB()))
    nova = Nova(
        bench.options.peers, bench.new_folder(), rabbitmq, mariadb, service_down_time=86_400
    )
    bench.enter_context(nova).start({"cmp": "FakeDriver"})
    end(nova.computes["cmp"])
    multiply(nova.databases, count)

    ours = bench.enter_context(Cloud(bench.new_folder(), rabbitmq, bench.new_ledger()))
    write_config(
        ours.config,
        DEFAULT={"transport_url": ours.url},
        database={"connection": ours.ledger},
        nova=nova.gateway_section(),
    )
    ours.worker()
    began, process = time.monotonic(), ours.spawn("nova")
    wait_until(lambda: "Serving Nova" in process.log or process.poll(), _LONGEST_LOAD_S)
    loading = time.monotonic() - began
    check(len(ours.client.list_hosts()) == count, f"not all hosts were mirrored: {process.log}")
    nova.scheduler()

    transport = oslo_messaging.get_rpc_transport(cfg.ConfigOpts(), rabbitmq.url)
    bench.callback(transport.cleanup)
    target = oslo_messaging.Target(exchange="nova", topic="scheduler", version="4.5")
    conductor = oslo_messaging.get_rpc_client(
        transport, target, timeout=1800, call_monitor_timeout=60
    )
    # Each also has a queue of its own.
    sides = [
        conductor.prepare(server=name) for name in (f"{socket.gethostname()}-gateway", "controller")
    ]

    def boot(side: oslo_messaging.RPCClient, watch: Stopwatch) -> None:
        server = str(uuid.uuid4())
        context, arguments = call_of("plain_boot", [server], instance_uuid=server)
        ((chosen, *_),) = watch(lambda: side.call(context, "select_destinations", **arguments))
        held = nova.placement("GET", f"/allocations/{server}")["allocations"]
        check(list(held) == [chosen[DATA]["compute_node_uuid"]], "a reply had no allocation")

    def be_refused(side: oslo_messaging.RPCClient, watch: Stopwatch) -> None:
        context, arguments = call_of("no_valid_host_nova")
        try:
            watch(lambda: side.call(context, "select_destinations", **arguments))
        except oslo_messaging.RemoteError as refusal:
            check(refusal.exc_type == "NoValidHost", f"it failed: {refusal}")
        else:
            check(False, "5,000 vCPUs should have been refused")

    boots, refusals = ([bench.stopwatch(name) for _ in sides] for name in ("boot", "refusal"))
    for side in sides:
        boot(side, Stopwatch(None))  # in which it fills its caches
    for _ in range(_ROUNDS):
        for side, booting, refusing in zip(sides, boots, refusals, strict=True):
            for _ in range(_CALLS_IN_A_ROUND):
                boot(side, booting)
            be_refused(side, refusing)

    what, peer = f"through the gateway, {count:,} fake hosts", "nova-scheduler"
    bench.row(f"A boot {what}", boots[0].median, (peer, boots[1].median))
    slowest = [percentile(watch.seconds, 95) for watch in boots]
    bench.row(f"95th percentile of a boot {what}", slowest[0], (peer, slowest[1]))
    bench.row(f"A refusal {what}", refusals[0].median, (peer, refusals[1].median))
    bench.row(f"The gateway's first load of {count:,} hosts", Figure(loading))
