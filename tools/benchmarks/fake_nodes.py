"""Multiplies a cloud's one compute node, row by row. A process for each would take 150 MB."""

import uuid
from collections.abc import Mapping

import sqlalchemy as sa

#: Each database's tables, parents first, with the columns that tell one node from another.
_TABLES = {
    "api": {"host_mappings": "host=name"},
    "cell1": {
        "services": "id=number uuid=other_uuid host=name",
        "compute_nodes": "id=number uuid=uuid service_id=number host=name hypervisor_hostname=name",
    },
    "placement": {
        "resource_providers": "id=number uuid=uuid name=name root_provider_id=number",
        "inventories": "resource_provider_id=number",
        "resource_provider_traits": "resource_provider_id=number",
    },
}
_FIRST_NUMBER = 1000


def multiply(databases: Mapping[str, str], count: int) -> None:
    nodes = [
        {"number": n, "name": f"cmp{n}", "uuid": str(uuid.uuid4()), "other_uuid": str(uuid.uuid4())}
        for n in range(_FIRST_NUMBER, _FIRST_NUMBER + count - 1)
    ]
    for database, tables in _TABLES.items():
        with sa.create_engine(databases[database], poolclass=sa.NullPool).begin() as connection:
            for name, renamed in tables.items():
                table = sa.Table(name, sa.MetaData(), autoload_with=connection)
                rows = connection.execute(table.select()).mappings().all()
                originals = [
                    {column: value for column, value in row.items() if column != "id"}
                    for row in rows
                    if row.get("binary", "nova-compute") == "nova-compute"
                ]
                columns = dict(pair.split("=") for pair in renamed.split())
                changes = [{column: node[key] for column, key in columns.items()} for node in nodes]
                connection.execute(table.insert(), [r | c for c in changes for r in originals])
