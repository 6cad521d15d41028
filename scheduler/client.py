"""The calls, as Python methods."""

import contextlib
import time
from collections.abc import Callable, Mapping
from typing import Any, Protocol, Self

from oslo_context.context import RequestContext, generate_request_id

from scheduler import config
from scheduler.bus.broker import Broker
from scheduler.bus.sender import Sender
from scheduler.errors import InvalidConfig
from scheduler.model.policy import fits_a_topic
from scheduler.model.report import parse_broadcast
from scheduler.model.request import with_ids
from scheduler.model.settings import Settings

Json = dict[str, Any]

# Long enough to ride out a worker's restart, and short enough that an outage is news in seconds.
_PATIENCE_S = 3


class _Backend(Protocol):
    destination: str

    def call(self, context: Json, method: str, arguments: Json) -> Any: ...

    def close(self) -> None: ...


class _InProcess:
    def __init__(self, connection: str, settings: Settings, clock: Callable[[], float]) -> None:
        # Imported here, so that agents and conductors on a bus load neither NumPy nor SQLAlchemy.
        from scheduler.service.service import Service

        self._service = Service(connection, settings, clock=clock)
        self.destination = f"the ledger at {self._service.ledger_name}"

    def call(self, context: Json, method: str, arguments: Json) -> Any:
        return self._service.call(context, None, method, arguments)

    def close(self) -> None:
        self._service.close()


class _OverTheBus:
    def __init__(self, broker: Broker, settings: Settings, timeout: float) -> None:
        self._broker = broker
        self._settings = settings
        self._sender = Sender(broker, timeout, _PATIENCE_S)
        self.destination = f"the broker at {broker.name}"

    def call(self, context: Json, method: str, arguments: Json) -> Any:
        if method == "update_capabilities":
            # Nobody answers a broadcast, so this is the sender's only way to learn of a mistake.
            parse_broadcast(arguments["report"], self._settings.countable_capabilities)
            return self._sender.broadcast(context, arguments["report"])
        # Failing the aggregate's own worker, any other can route the call or say what is wrong.
        return self._sender.call(
            context, [*_named(arguments.get("request")), None], method, arguments
        )

    def close(self) -> None:
        self._sender.close()
        self._broker.close()


def _named(request: object) -> list[str]:
    name = request.get("aggregate") if isinstance(request, Mapping) else None
    with contextlib.suppress(ValueError):
        return [fits_a_topic(name)] if name and isinstance(name, str) else []
    return []


class Client:
    """Calls the workers on `transport_url`, or runs the same service here on `connection`.

    With neither, `config_file` decides as it does for the commands. Other keyword arguments set
    `[scheduler]` options. Over the bus, a call ends within `timeout` seconds. `context` says who
    is calling; without one, the client may act for any project. It is safe to share by threads.
    """

    def __init__(
        self,
        transport_url: str | None = None,
        connection: str | None = None,
        *,
        config_file: config.Files = (),
        timeout: float = 30,
        context: RequestContext | Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        if transport_url and connection:
            raise InvalidConfig("give a Client transport_url or connection, not both")
        if not (isinstance(timeout, int | float) and 0 < timeout <= 86_400):
            raise InvalidConfig(f"timeout: must be seconds, up to a day, not {timeout!r}")
        conf = config.load(config_file)
        config.override(conf, "scheduler", options)
        settings = config.settings(conf)
        self._context = context.to_dict() if isinstance(context, RequestContext) else context or {}
        self._backend: _Backend
        if url := transport_url or (not connection and conf.transport_url):
            self._backend = _OverTheBus(Broker(conf, url), settings, timeout)
        else:
            ledger = connection or config.ledger_url(conf)
            self._backend = _InProcess(ledger, settings, self._now)

    def select_destinations(self, request: Mapping[str, Any]) -> Json:
        """Choose and claim a host for every instance of the request, or for none."""
        return dict(self._call("select_destinations", request=with_ids(request)))

    def confirm(self, instance_uuid: str, claim_id: str | None = None) -> Json:
        """Make a claim permanent. Call it before starting the instance."""
        return dict(self._call("confirm", instance_uuid=instance_uuid, claim_id=claim_id))

    def release(self, instance_uuid: str, claim_id: str | None = None) -> Json:
        """End a claim, if it has not ended. Call it after the instance has stopped."""
        return dict(self._call("release", instance_uuid=instance_uuid, claim_id=claim_id))

    def claim_alternate(self, instance_uuid: str, host: str, claim_id: str | None = None) -> Json:
        """Swap a claim for a new, pending one on `host`; or raise, and leave it as it was."""
        return dict(
            self._call("claim_alternate", instance_uuid=instance_uuid, host=host, claim_id=claim_id)
        )

    def list_claims(self, host: str | None = None) -> list[Json]:
        """The claims that hold capacity."""
        return list(self._call("list_claims", host=host))

    def explain(self, request: Mapping[str, Any], limit: int | None = None) -> Json:
        """The hosts that a request could get, best first, and why not the others."""
        return dict(self._call("explain", request=request, limit=limit))

    def get_host(self, name: str) -> Json:
        return dict(self._call("get_host", name=name))

    def list_hosts(self) -> list[Json]:
        return list(self._call("list_hosts"))

    def apply(self, fleet: Mapping[str, Any], prune: bool = False) -> Json:
        """Create or replace the entries of a fleet file, all or nothing."""
        return dict(self._call("apply", fleet=fleet, prune=prune))

    def update_capabilities(self, report: Mapping[str, Any]) -> None:
        """Broadcast a host's report."""
        self._call("update_capabilities", report=report)

    def close(self) -> None:
        self._backend.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __str__(self) -> str:
        return self._backend.destination

    def _now(self) -> float:
        return time.time()

    def _call(self, method: str, **arguments: Any) -> Any:
        context = {"request_id": generate_request_id(), **self._context}
        return self._backend.call(context, method, arguments)
