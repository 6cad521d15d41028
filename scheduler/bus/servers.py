"""The RPC servers of one worker: one for each topic that it serves."""

import socket
import threading
from collections.abc import Callable, Collection, Mapping
from typing import Any

import oslo_messaging
from oslo_context.context import RequestContext
from oslo_log import log

from scheduler.bus import topics
from scheduler.bus.broker import Broker
from scheduler.errors import HintNotHonored, NoValidHost, SchedulerError

LOG = log.getLogger(__name__)

#: Answers a call: context, the aggregate of its topic, method, arguments.
Handler = Callable[[Mapping[str, Any], str | None, str, Mapping[str, Any]], Any]

# Decisions take turns anyway. More threads only help to send replies and to wait on other workers.
_THREADS = 16
_CHECK_EVERY_S = 0.5


class _Endpoint:
    target = oslo_messaging.Target(version=topics.VERSION)

    def __init__(self, aggregate: str | None, methods: Collection[str], handle: Handler) -> None:
        for method in methods:
            setattr(self, method, _method(aggregate, method, handle))


def _with_a_thread_to_spare(handle: Handler, check_health: Callable[[], None]) -> Handler:
    """oslo.messaging queues calls without limit. While the rest are stuck, one turns those away."""
    turns = threading.Semaphore(_THREADS)

    def take_a_turn(*call: Any) -> Any:
        check_health()
        while not turns.acquire(timeout=_CHECK_EVERY_S):
            check_health()
        try:
            return handle(*call)
        finally:
            turns.release()

    return take_a_turn


def _method(aggregate: str | None, name: str, handle: Handler) -> Callable[..., Any]:
    @oslo_messaging.expected_exceptions(SchedulerError)  # type: ignore[untyped-decorator]
    def method(context: Mapping[str, Any], /, **arguments: Any) -> Any:
        # Creating it puts the request's id on this thread's log lines.
        RequestContext.from_dict(dict(context))
        try:
            return handle(context, aggregate, name, arguments)
        except Exception as problem:
            failure = problem
        # Logged out here, or oslo.log would append the error to each line a second time.
        if isinstance(failure, SchedulerError) and type(failure) is not SchedulerError:
            level = log.INFO if isinstance(failure, NoValidHost | HintNotHonored) else log.WARNING
            LOG.log(level, "%s: %s: %s", name, type(failure).__name__, failure)
            raise failure
        LOG.error("%s failed", name, exc_info=failure)
        if isinstance(failure, SchedulerError):
            raise failure
        # Otherwise a caller would rebuild it as one of its own built-in exceptions.
        raise SchedulerError(f"{name} failed: see the worker's log") from failure

    return method  # type: ignore[no-any-return]


class Servers:
    def __init__(
        self,
        broker: Broker,
        methods: Collection[str],
        handle: Handler,
        check_health: Callable[[], None],
    ) -> None:
        """While `check_health` raises, that is every new call's answer."""
        # A worker that freezes takes no more calls than this, and the rest go to the others.
        broker.transport.conf.set_default(
            "rabbit_qos_prefetch_count", _THREADS, "oslo_messaging_rabbit"
        )
        self._broker = broker
        self._check_health = check_health
        self._methods = methods
        self._handle = handle
        self._running: dict[str | None, Any] = {}
        self._stopping: list[threading.Thread] = []

    def serve(self, aggregates: Collection[str | None]) -> bool:
        """Listen for exactly these aggregates, None being any. True if that is a change."""
        wanted, running = set(aggregates), set(self._running)
        for aggregate in wanted - running:
            self._running[aggregate] = self._start(aggregate)
        self._stopping = [thread for thread in self._stopping if thread.is_alive()]
        for aggregate in running - wanted:
            # An idle server takes up to 6 s to stop, so they all stop at once, and unwaited.
            thread = threading.Thread(
                target=_stop, args=[self._running.pop(aggregate)], daemon=True
            )
            thread.start()
            self._stopping.append(thread)
        return wanted != running

    def drain(self) -> None:
        """Take no more calls, and answer those in flight."""
        self.serve(())
        for thread in self._stopping:
            thread.join()

    def _start(self, aggregate: str | None) -> Any:
        # The broker keeps a queue for each server name for good, so restarts reuse one.
        target = oslo_messaging.Target(
            exchange=topics.EXCHANGE, topic=topics.topic_of(aggregate), server=socket.gethostname()
        )
        handle = _with_a_thread_to_spare(self._handle, self._check_health)
        endpoint = _Endpoint(aggregate, self._methods, handle)
        server = oslo_messaging.get_rpc_server(self._broker.transport, target, [endpoint])
        server.start(override_pool_size=_THREADS + 1)
        return server


def _stop(server: Any) -> None:
    server.stop()
    server.wait()
