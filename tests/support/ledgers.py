"""Reaches into a ledger's database, past the service."""

import contextlib

import sqlalchemy as sa

from scheduler._ledger import schema
from scheduler._ledger.databases.database import Database
from scheduler._ledger.upgrade import upgrade
from tests.support.cloud import write_config
from tests.support.servers import free_ports
from tests.support.shapes import ask, host, select, start


def execute(url, statement, **values):
    with contextlib.closing(Database(url)) as database, database.connect(writing=True) as sql:
        result = sql.execute(sa.text(statement), values)
        rows = result.all() if result.returns_rows else None
        sql.commit()
        return rows


def stored(url, *tables):
    """The characters in all the rows of these tables, or of all."""
    rows = (execute(url, f"SELECT * FROM {name}") for name in tables or schema.metadata.tables)
    return sum(len(str(value)) for some in rows for row in some for value in row if value)


def migrate(url, **options):
    with contextlib.closing(Database(url)) as database:
        return upgrade(database, **options)


def server_of(url, request):
    return request.getfixturevalue(url.partition(":")[0])


def configure(folder, url):
    """Points the commands at this ledger, and returns the option that does so for a worker."""
    connection = {"connection": url.replace("$", "$$")}
    write_config(folder / ".scheduler/scheduler.conf", database=connection)
    # A worker opens its ledger before it looks for the broker.
    broker = {"transport_url": f"rabbit://127.0.0.1:{free_ports(1)[0]}/"}
    file = write_config(folder / "worker.conf", DEFAULT=broker, database=connection)
    return f"--config-file={file}"


def fill(client):
    """Puts something in most tables."""
    client.apply({"hosts": [host("h", gpus=8)], "flavors": {"m1": {"vcpus": 1}}})
    client.update_capabilities(host("node"))
    start(client, "running", gpus=1)
    select(client, "waiting", gpus=1)
    client.create_lease(ask(gpus=1), "now", "1h", id="active")
    client.create_lease(ask(gpus=1), "+2h", "1h", id="reserved")


def contents(client):
    calls = ("list_claims", "list_leases", "list_lease_events", "export", "list_policy_versions")
    return [client.why("running"), *(getattr(client, call)() for call in calls)]
