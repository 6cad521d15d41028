"""serve.py compute|placement|others PORT: one API on loopback. It runs in Nova's environment."""

import json
import socketserver
import sys
from wsgiref import simple_server

PROJECT, USER = "a" * 32, "b" * 32
PLAIN_IMAGE = "11111111-1111-4111-8111-111111111111"
CHOOSY_IMAGE = "22222222-2222-4222-8222-222222222222"
ARM_IMAGE = "33333333-3333-4333-8333-333333333333"

_SNAPSHOT = "44444444-4444-4444-8444-444444444444"
_IMAGE = {
    "name": "tiny",
    "status": "active",
    "visibility": "public",
    "disk_format": "raw",
    "container_format": "bare",
    "size": 1024,
    "min_ram": 0,
    "min_disk": 0,
    "owner": PROJECT,
    "checksum": "0" * 32,
    "tags": [],
    "created_at": "2026-01-01T00:00:00Z",
    "updated_at": "2026-01-01T00:00:00Z",
}
_PROPERTIES = {
    PLAIN_IMAGE: {},
    _SNAPSHOT: {},
    CHOOSY_IMAGE: {"hw_architecture": "x86_64", "trait:COMPUTE_IMAGE_TYPE_RAW": "required"},
    ARM_IMAGE: {"hw_architecture": "aarch64"},
}


def others(environ, start):
    """All that Nova asks of Glance and Neutron for servers with no network."""
    path, status = environ["PATH_INFO"], "200 OK"
    last = path.rpartition("/")[2].removesuffix(".json")
    if path == "/v2/schemas/image":
        known = {key: {} for key in ("id", *_IMAGE)}
        body = {"name": "image", "properties": known, "additionalProperties": {"type": "string"}}
    elif path == "/v2/images":  # the snapshot of a server that is being shelved
        body = {"id": _SNAPSHOT, **_IMAGE}
    elif last in _PROPERTIES:
        body = {"id": last, **_IMAGE, **_PROPERTIES[last]}
    elif last == "extensions":  # live migration insists on this one
        body = {"extensions": [{"alias": "binding-extended", "name": "Port Bindings Extended"}]}
    elif path.startswith("/v2.0/"):
        body = {last.replace("-", "_"): []}
    else:
        body, status = {}, "404 Not Found"
    start(status, [("Content-Type", "application/json")])
    return [json.dumps(body).encode()]


def as_an_administrator(application):
    """There is no Keystone, so this sets the headers that its middleware would."""
    identity = {
        "HTTP_X_USER_ID": USER,
        "HTTP_X_PROJECT_ID": PROJECT,
        "HTTP_X_ROLES": "admin,manager,member,reader,service",
    }
    return lambda environ, start: application(environ | identity, start)


class Server(socketserver.ThreadingMixIn, simple_server.WSGIServer):
    daemon_threads = True
    request_queue_size = 128


if __name__ == "__main__":
    port, which = int(sys.argv.pop()), sys.argv.pop()  # both real ones parse the rest themselves
    if which == "compute":
        from nova.wsgi.osapi_compute import application
    elif which == "placement":
        from placement.wsgi.api import application
    else:
        application = others
    served = as_an_administrator(application)
    simple_server.make_server("127.0.0.1", port, served, Server).serve_forever()
