"""Placement's WSGI application on SQLite, called with no HTTP server and no Keystone."""

import itertools
import time
import uuid
from collections import Counter, defaultdict
from typing import Any

import webob
from oslo_config import cfg
from placement import conf, db_api, deploy
from placement.db.sqlalchemy import models

from tools.benchmarks.shapes import Json, providers

_LIMIT = 1000
_MITIGATIONS = [
    ("max_allocation_candidates", _LIMIT, "placement"),
    ("allocation_candidates_generation_strategy", "breadth-first", "placement"),
    ("optimize_for_wide_provider_trees", True, "workarounds"),
]
_HEADERS = {
    "Accept": "application/json",
    "OpenStack-API-Version": "placement 1.39",
    "X-Auth-Token": "admin",
    "X-Roles": "admin,service",
}
_TABLES = models.BASE.metadata.tables
#: Each with the column that names a provider.
_FILLED = {
    "resource_providers": "id",
    "inventories": "resource_provider_id",
    "allocations": "resource_provider_id",
}


def _uuid(path: str) -> str:
    return str(uuid.uuid5(uuid.NAMESPACE_URL, path))


class Placement:
    def __init__(self, database: str, is_mitigated: bool) -> None:
        options = cfg.ConfigOpts()
        conf.register_opts(options)
        options.set_override("connection", database, "placement_database")
        options([], default_config_files=[], default_config_dirs=[])
        options.set_override("auth_strategy", "noauth2", "api")
        for override in _MITIGATIONS if is_mitigated else ():
            options.set_override(*override)
        db_api.configure(options)
        self._engine = db_api.get_placement_engine()
        models.BASE.metadata.create_all(self._engine)
        self._app = deploy.loadapp(options)
        with self._engine.connect() as connection:
            classes = connection.execute(_TABLES["resource_classes"].select())
            self._classes = {row.name: row.id for row in classes}
        self._ids: dict[str, int] = defaultdict(itertools.count(1).__next__)
        self._paths: dict[str, str] = {}
        self._call("GET", "/allocation_candidates?resources=VGPU:1")  # warms it up

    def update(self, hosts: list[Json], is_all: bool = False) -> None:
        """Write these hosts straight into its tables, which is far quicker than its API."""
        rows: dict[str, list[Json]] = {name: [] for name in _FILLED}
        for path, provider in itertools.chain.from_iterable(map(providers, hosts)):
            self._add_rows(rows, path, provider)
        ids = [row["id"] for row in rows["resource_providers"]]
        with self._engine.begin() as connection:
            for name, key in _FILLED.items():
                table = _TABLES[name]
                connection.execute(table.delete().where(is_all or table.c[key].in_(ids)))
                connection.execute(table.insert(), rows[name])
            connection.exec_driver_sql("ANALYZE")

    def candidates(self, query: str) -> tuple[float, list[Json], Json]:
        """The seconds taken, the allocations by path, and the free memory of each host."""
        seconds, answer = self._call("GET", f"/allocation_candidates?limit={_LIMIT}&{query}")
        found = [
            {self._paths[key]: some["resources"] for key, some in one["allocations"].items()}
            for one in answer["allocation_requests"]
        ]
        free: Counter[str] = Counter()
        for summary in answer["provider_summaries"].values():
            if memory := summary["resources"].get("MEMORY_MB"):
                host = self._paths[summary["root_provider_uuid"]]
                free[host] += memory["capacity"] - memory["used"]
        return seconds, found, free

    def candidates_on(self, host: str, query: str) -> tuple[float, list[Json], Json]:
        groups = [part.partition("=")[0] for part in query.split("&")]
        suffixes = [key.removeprefix("resources") for key in groups if key.startswith("resources")]
        return self.candidates("&".join([query, *(f"in_tree{s}={_uuid(host)}" for s in suffixes)]))

    def claim(self, allocations: Json) -> float:
        """The seconds that it takes. It is then given back, so that both fleets stay the same."""
        address = f"/allocations/{uuid.uuid4()}"
        body = {
            "allocations": {_uuid(path): {"resources": some} for path, some in allocations.items()},
            "consumer_generation": None,
            "consumer_type": "INSTANCE",
            "project_id": "project",
            "user_id": "user",
        }
        seconds, _ = self._call("PUT", address, body)
        self._call("DELETE", address)
        return seconds

    def _add_rows(self, rows: dict[str, list[Json]], path: str, provider: Json) -> None:
        own, root, parent = self._ids[path], path.partition("/")[0], path.rpartition("/")[0]
        self._paths[_uuid(path)] = path
        rows["resource_providers"].append(
            {
                "id": own,
                "uuid": _uuid(path),
                "name": path,
                "generation": 1,
                "root_provider_id": self._ids[root],
                "parent_provider_id": self._ids[parent] if parent else None,
            }
        )
        for name, stock in provider.get("inventory", {}).items():
            key = {"resource_provider_id": own, "resource_class_id": self._classes[name]}
            stock = stock if isinstance(stock, dict) else {"total": stock, "allocation_ratio": 1.0}
            units = {"reserved": 0, "min_unit": 1, "max_unit": stock["total"], "step_size": 1}
            rows["inventories"].append(key | units | stock)
            if used := provider.get("used", {}).get(name):
                rows["allocations"].append(key | {"consumer_id": _uuid(root), "used": used})

    def _call(self, method: str, address: str, body: Json | None = None) -> tuple[float, Any]:
        request = webob.Request.blank(address, method=method, headers=_HEADERS)
        if body:
            request.content_type, request.json = "application/json", body
        began = time.perf_counter()
        response = request.get_response(self._app)
        seconds = time.perf_counter() - began
        if response.status_int >= 300:
            raise RuntimeError(f"{method} {address}: {response.status}: {response.text[:500]}")
        return seconds, response.json if response.body else None
