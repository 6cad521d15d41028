"""A textbook batch queue that counts nodes. It shares nothing with the scheduler.

The textbook leaves open what comes first within one second. Here the jobs that reach their limits
end together; then those that finish early end, and then new ones arrive, one at a time and in the
order of arrival. The queue is looked at after each of these steps.
"""

from typing import NamedTuple


class BatchJob(NamedTuple):
    number: int
    submit: int
    nodes: int
    limit: int
    run: int


def start_times(jobs, nodes, backfill):
    """Each job's start by its number, first come first served, or with EASY backfilling."""
    coming = sorted(jobs, key=lambda job: job.submit)
    order = {job: at for at, job in enumerate(coming)}
    queue, running, starts = [], [], {}

    def free():
        return nodes - sum(job.nodes for job in running)

    def start(job):
        queue.remove(job)
        running.append(job)
        starts[job.number] = now

    def deadline(job):
        return starts[job.number] + job.limit

    def end(job):
        return starts[job.number] + min(job.run, job.limit)

    def free_at(time):
        return free() + sum(job.nodes for job in running if deadline(job) <= time)

    def schedule():
        while queue and queue[0].nodes <= free():
            start(queue[0])
        if not (queue and backfill):
            return
        shadow = min(time for time in map(deadline, running) if free_at(time) >= queue[0].nodes)
        extra = free_at(shadow) - queue[0].nodes
        for job in queue[1:]:
            is_over_in_time = now + job.limit <= shadow
            if job.nodes <= free() and (is_over_in_time or job.nodes <= extra):
                extra -= 0 if is_over_in_time else job.nodes
                start(job)

    while coming or running:
        now = min([*map(end, running), *(job.submit for job in coming[:1])])
        if timed_out := [job for job in running if deadline(job) == now]:
            running[:] = [job for job in running if job not in timed_out]
            schedule()
        for job in sorted((job for job in running if end(job) == now), key=order.get):
            running.remove(job)
            schedule()
        while coming and coming[0].submit == now:
            queue.append(coming.pop(0))
            schedule()
    return starts
