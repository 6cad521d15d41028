"""What a worker says of itself, for `status` and for other workers."""

from dataclasses import dataclass, field

from scheduler._model.meter import Sample

ANNOUNCE_EVERY_S = 2
_DOWN_AFTER_S = 4 * ANNOUNCE_EVERY_S


@dataclass(frozen=True, slots=True)
class WorkerRecord:
    name: str
    policy_version: int
    #: The aggregates on whose topics it listens.
    topics: tuple[str, ...] = ()
    #: Why it cannot serve some of them.
    problems: dict[str, str] = field(default_factory=dict)
    #: That of the ledger that it wrote this to. A copy of the ledger has another.
    location: str | None = None
    #: What it last asked other workers to find here, as proof that they share its ledger.
    token: str | None = None
    seen_at: float = field(default=0.0, compare=False)
    samples: list[Sample] = field(default_factory=list, compare=False)

    def is_up(self, now: float) -> bool:
        return now - self.seen_at < _DOWN_AFTER_S
