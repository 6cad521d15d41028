"""Listening workers, driven as the bus drives them, on a moved clock."""

from scheduler import _config
from scheduler._service.service import Service


class World:
    def __init__(self, ledger):
        self.ledger, self.now, self.listening, self.started = ledger, 1000.0, [], []

    def start_worker(self):
        worker = Service(
            self.ledger, _config.settings(_config.load(())), {}, clock=lambda: self.now
        )
        self.started.append(worker)
        self.listening.append(worker)
        self.wait(0)
        return worker

    def wait(self, seconds):
        for step in [0, *[1] * seconds]:
            self.now += step
            for worker in self.listening:
                worker.hear([], self.now)
                worker.run_periodic_tasks()

    def broadcast(self, *reports):
        for worker in self.listening:
            worker.hear(reports, self.now)

    def outage(self, seconds):
        """Every worker is killed, and one starts after that long."""
        self.listening.clear()
        self.wait(seconds)
        return self.start_worker()


def call(worker, method, **arguments):
    return worker.call({}, None, method, arguments)


def is_up(worker, name="h"):
    return call(worker, "get_host", name=name)["up"]
