"""As much of Keystone, Placement and the compute API as the gateway uses, on one loopback port."""

import json
import re
import threading
import uuid
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

PASSWORD, TOKEN = "a-password", "a-token"
_RULES = {
    "reserved": 0,
    "min_unit": 1,
    "max_unit": 2**31 - 1,
    "step_size": 1,
    "allocation_ratio": 1,
}
_USUAL = {"VCPU": 16, "MEMORY_MB": 16_384, "DISK_GB": 100}


class Failure(Exception):
    def __init__(self, status, detail="", code="placement.undefined_code"):
        self.status, self.body = status, {"errors": [{"detail": detail, "code": code}]}


class Imitation:
    """Providers go by their names. Tests change its attributes as the real services would."""

    def __init__(self):
        self.providers, self.nodes, self.services, self.aggregates = {}, {}, {}, {}
        self.flavors = []
        #: Amounts by provider's name, for each consumer.
        self.allocations = {}
        self._generations = Counter()
        self.calls = []
        #: Called with the method and the path, before and after a request has its effect.
        self.before = self.after = lambda method, path: None
        self.page_size = 1000
        self.lock = threading.RLock()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.imitation = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def credentials(self):
        user = {"username": "nova", "password": PASSWORD, "user_domain_id": "default"}
        project = {"project_name": "service", "project_domain_id": "default"}
        return {"auth_type": "v3password", "auth_url": f"{self.url}/identity/v3", **user, **project}

    def add_provider(self, name, parent=None, traits=(), aggregates=(), **inventories):
        with self.lock:
            self.providers[name] = {
                "parent": parent,
                "generation": 0,
                "traits": list(traits),
                "aggregates": list(aggregates),
                "inventories": {
                    kind: _RULES | (given if isinstance(given, dict) else {"total": given})
                    for kind, given in inventories.items()
                },
            }

    def add_node(self, name, host=None, traits=(), **more):
        with self.lock:
            self.add_provider(name, traits=["COMPUTE_IMAGE_TYPE_RAW", *traits], **_USUAL | more)
            self.nodes[name] = host or name
            self.services.setdefault(host or name, {"state": "up", "status": "enabled"})

    def change(self, name, **parts):
        with self.lock:
            self.providers[name] |= parts | {"generation": self.providers[name]["generation"] + 1}

    def add_aggregate(self, name, hosts, metadata=None):
        self.aggregates[name] = {"hosts": hosts, "metadata": metadata or {}}

    def allocate(self, consumer, allocations):
        with self.lock:
            # As in Placement, the providers that it leaves for others do not show it.
            left = self.allocations.pop(consumer, {})
            for name in allocations or left:
                self.change(name)
            self._generations[consumer] += 1
            if allocations:
                self.allocations[consumer] = allocations

    def delete(self, consumer):
        """As in Placement, no generation shows it."""
        with self.lock:
            del self.allocations[consumer]

    def answer(self, method, path, query, body):
        routes = {
            "POST /identity/v3/auth/tokens": lambda: self._token(body),
            "GET /placement/resource_providers": lambda: self._listing(query.get("in_tree")),
            "GET /placement/resource_providers/(.+)/(.+)": self._part,
            "GET /placement/allocations/(.+)": self._held,
            "POST /placement/allocations": lambda: self._allocate(body),
            "GET /compute/os-hypervisors/detail": lambda: self._page(
                "hypervisors", list(map(self._hypervisor, self.nodes)), query
            ),
            "GET /compute/os-hypervisors/(.+)": self._one_hypervisor,
            "GET /compute/os-services": lambda: {
                "services": [{"host": host, **one} for host, one in self.services.items()]
            },
            "GET /compute/os-aggregates": lambda: {
                "aggregates": [
                    {"uuid": uuid_of(k), "name": k, **v} for k, v in self.aggregates.items()
                ]
            },
            "GET /compute/flavors/detail": lambda: self._page("flavors", self.flavors, query),
        }
        for pattern, route in routes.items():
            if found := re.fullmatch(pattern, f"{method} {path}"):
                with self.lock:
                    return json.dumps(route(*found.groups()))
        raise AssertionError(f"the gateway has no business with {method} {path}")

    def _token(self, body):
        if body["auth"]["identity"]["password"]["user"]["password"] != PASSWORD:
            raise Failure(401)
        catalog = [
            {"type": kind, "endpoints": [{"interface": "internal", "url": f"{self.url}/{kind}"}]}
            for kind in ("placement", "compute")
        ]
        token = {"methods": ["password"], "expires_at": "2999-01-01T00:00:00Z", "catalog": catalog}
        return {"token": token}

    def _root(self, name):
        parent = self.providers[name]["parent"]
        return self._root(parent) if parent else name

    def _named(self, wanted, status=404):
        if name := next((name for name in self.providers if uuid_of(name) == wanted), None):
            return name
        raise Failure(status, f"no resource provider {wanted}")

    def _listing(self, in_tree):
        listed = [
            {
                "uuid": uuid_of(name),
                "name": name,
                "generation": one["generation"],
                "parent_provider_uuid": one["parent"] and uuid_of(one["parent"]),
                "root_provider_uuid": uuid_of(self._root(name)),
            }
            for name, one in self.providers.items()
        ]
        return {
            "resource_providers": [p for p in listed if in_tree in (None, p["root_provider_uuid"])]
        }

    def _part(self, provider, part):
        name = self._named(provider)
        held = {
            c: {"resources": some[name]} for c, some in self.allocations.items() if name in some
        }
        parts = {"allocations": held, "usages": self._used(name, self.allocations)}
        return {part: (self.providers[name] | parts)[part]}

    def _used(self, name, allocations):
        return sum((Counter(some.get(name)) for some in allocations.values()), Counter())

    def _generation(self, consumer):
        return self._generations[consumer] if consumer in self.allocations else None

    def _held(self, consumer):
        held = self.allocations.get(consumer, {})
        allocations = {uuid_of(name): {"resources": amounts} for name, amounts in held.items()}
        return {"allocations": allocations, "consumer_generation": self._generation(consumer)}

    def _allocate(self, body):
        wanted = {}
        for consumer, entry in body.items():
            if entry["consumer_generation"] != self._generation(consumer):
                raise Failure(409, "consumer generation conflict", "placement.concurrent_update")
            given = entry["allocations"].items()
            wanted[consumer] = {self._named(key, 400): one["resources"] for key, one in given}
        for name in {name for some in wanted.values() for name in some}:
            for kind, used in self._used(name, self.allocations | wanted).items():
                has = self.providers[name]["inventories"].get(kind)
                if not has or used > (has["total"] - has["reserved"]) * has["allocation_ratio"]:
                    raise Failure(409, f"{kind} on {uuid_of(name)} would exceed the capacity")
        for consumer, allocations in wanted.items():
            self.allocate(consumer, allocations)
        return {}

    def _hypervisor(self, name):
        return {
            "id": uuid_of(name),
            "hypervisor_hostname": name,
            "hypervisor_type": "QEMU",
            "hypervisor_version": 9_000_000,
            "cpu_info": {"arch": "x86_64", "vendor": "AMD"},
            "service": {"host": self.nodes[name]},
        }

    def _one_hypervisor(self, wanted):
        if (name := self._named(wanted)) not in self.nodes:
            raise Failure(404)
        return {"hypervisor": self._hypervisor(name)}

    def _page(self, key, entries, query):
        ids = [entry["id"] for entry in entries]
        start = ids.index(query["marker"]) + 1 if "marker" in query else 0
        page = entries[start : start + self.page_size]
        links = [{"rel": "next", "href": "http://127.0.0.1:1/"}] * (len(page) == self.page_size)
        return {key: page, f"{key}_links": links}


def uuid_of(name):
    return str(uuid.uuid5(uuid.NAMESPACE_OID, name))


class _Handler(BaseHTTPRequestHandler):
    def respond(self):
        imitation, url = self.server.imitation, urlsplit(self.path)
        sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        imitation.calls.append(f"{self.command} {self.path}")
        try:
            if self.headers.get("X-Auth-Token") != TOKEN and "identity" not in url.path:
                raise Failure(401)
            imitation.before(self.command, url.path)
            query = dict(parse_qsl(url.query))
            status, text = (
                200,
                imitation.answer(self.command, url.path, query, sent and json.loads(sent)),
            )
            imitation.after(self.command, url.path)
        except Failure as failure:
            status, text = failure.status, json.dumps(failure.body)
        self.send_response(status)
        self.send_header("X-Subject-Token", TOKEN)
        self.end_headers()
        self.wfile.write(text.encode())

    do_GET = do_POST = respond  # noqa: N815

    def log_message(self, *_):
        pass
