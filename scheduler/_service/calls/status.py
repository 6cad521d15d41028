"""Who serves what, and how the hosts stand."""

from scheduler._model.workers import WorkerRecord
from scheduler._service.access import OPERATOR
from scheduler._service.hosts.states import count_by_state
from scheduler._service.registry import Call, declare
from scheduler._service.views import Json


@declare(OPERATOR, reads=True)
def status(call: Call) -> Json:
    core, replica = call.core, call.core.replica
    with core.lock:
        policy, now, workers = replica.policy, replica.clock(), replica.workers()
        if call.bus is None and not any(worker.is_up(now) for worker in workers):
            topics = tuple(policy.aggregate_names)
            workers.append(
                WorkerRecord("this process", policy.version, topics, core.review(), seen_at=now)
            )
        counts = {name: int(replica.table.members(name).sum()) for name in policy.governing}
        hosts = count_by_state(replica.table)

    def served_by(worker: WorkerRecord) -> list[str]:
        return sorted(policy.governing.intersection(worker.topics) - worker.problems.keys())

    serving = {worker.name: served_by(worker) for worker in workers if worker.is_up(now)}
    aggregates: list[Json] = [
        {
            "name": name,
            "stack": policy.stack_of(name)[0],
            "host_count": counts[name],
            "workers": [worker for worker, names in serving.items() if name in names],
        }
        for name in sorted(policy.governing)
    ]
    return {
        "policy_version": policy.version,
        "hosts": hosts,
        "workers": [
            {
                "name": worker.name,
                "up": worker.is_up(now),
                "seen_ago": int(max(0, now - worker.seen_at)),
                "policy_version": worker.policy_version,
                "aggregates": served_by(worker),
                "problems": list(worker.problems.values()),
            }
            for worker in workers
        ],
        "aggregates": aggregates,
        # No route leads to an empty `default`, which nobody asked for.
        "unserved": [
            one["name"]
            for one in aggregates
            if not one["workers"] and (one["host_count"] or one["name"] in policy.aggregates)
        ],
    }
