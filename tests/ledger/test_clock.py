"""Workers go by the database's clock, whatever their own say."""

import time
from datetime import UTC, datetime, timedelta

import pytest

from tests.support.shapes import ask, host, select

DAY = 86_400


@pytest.fixture
def skew(monkeypatch):
    def skew(seconds):
        wall, monotonic = time.time, time.monotonic
        monkeypatch.setattr(time, "time", lambda: wall() + seconds)
        monkeypatch.setattr(time, "monotonic", lambda: monotonic() + seconds)

    return skew


@pytest.mark.parametrize("starts_skewed", [True, False])
def test_a_fast_worker_expires_and_starts_nothing_early(ledger, connect, skew, starts_skewed):
    right = connect(ledger)
    right.apply({"hosts": [host("a"), host("b")]})
    select(right, "pending", force_hosts=["a"])
    right.create_lease(ask(force_hosts=["b"]), "+1h", "1h", id="later")
    running = connect(ledger)
    skew(DAY)
    fast = connect(ledger) if starts_skewed else running
    assert fast.get_lease("later")["state"] == "reserved"
    assert "pending" in [claim["instance_uuid"] for claim in fast.list_claims()]


@pytest.mark.parametrize("seconds", [DAY, -DAY])
def test_now_is_the_databases(ledger, connect, skew, seconds):
    before = datetime.now(UTC) - timedelta(seconds=1)
    skew(seconds)
    client = connect(ledger)
    client.apply({"hosts": [host("h")]})
    start = datetime.fromisoformat(client.create_lease(ask(), "now", "1h")["start"])
    assert before <= start <= datetime.now(UTC)
