"""Writes traces of leases, and reads the timelines that come of them."""

from tests.support.batch import BatchJob

MODES = ("off", "aggressive", "conservative")


def swf_line(number, submit, nodes, limit, run, allocated=-1, status=1):
    return f"{number} {submit} -1 {run} {allocated} -1 -1 {nodes} {limit} -1 {status}{' -1' * 7}\n"


def swf(*jobs):
    return "".join(swf_line(*job) for job in jobs)


def jobs_in(text):
    """Those of a plain log that ran, read without the product's help."""
    rows = (line.split() for line in text.splitlines())
    jobs = (BatchJob(*(int(row[column - 1]) for column in (1, 2, 8, 9, 4))) for row in rows)
    return [job for job in jobs if job.run > 0]


def node_set(count, **amounts):
    amounts = amounts or {"CPU": 100, "Memory": 512}
    resources = "".join(f'<res type="{name}" amount="{n}"/>' for name, n in amounts.items())
    return f'<node-set numnodes="{count}">{resources}</node-set>'


def lease(nodes, duration, arrival="0:00:00", start=None, preemptible=None, real=None):
    """On one line. Best effort and preemptible, unless it has a start."""
    when = {None: "", "now": "<now/>"}.get(start, f'<exact time="{start}"/>')
    return (
        f'<lease-request arrival="{arrival}">'
        + (f'<realduration time="{real}"/>' if real else "")
        + f'<lease preemptible="{not start if preemptible is None else preemptible}">'
        + f"<nodes>{node_set(nodes) if isinstance(nodes, int) else nodes}</nodes>"
        + f'<start>{when}</start><duration time="{duration}"/></lease></lease-request>\n'
    )


def lwf(*leases, site=3):
    """The first lease is on line 4."""
    nodes = node_set(site) if isinstance(site, int) else site
    return (
        '<?xml version="1.0" encoding="utf-8"?>\n<lease-workload name="test">\n'
        + (f"<site><nodes>{nodes}</nodes></site>" if site else "")
        + f"<lease-requests>\n{''.join(leases)}</lease-requests></lease-workload>\n"
    )


def runs(timeline):
    """For each job, in the order of arrival, the start and end of each time that it ran."""
    return [list(zip(row["starts"], row["ends"], strict=True)) for row in timeline]


def minutes(*spans):
    return [(start * 60, end * 60) for start, end in spans]
