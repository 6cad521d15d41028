"""Starts and durations, as callers write them."""

from datetime import timedelta, timezone

import pytest

from scheduler import errors
from tests.support.leases import Site
from tests.support.shapes import ask


@pytest.mark.parametrize(
    ("duration", "seconds"),
    [
        (90, 90),
        ("90", 90),
        (0.2, 1),
        ("+2h", 7200),
        ("1.5H", 5400),
        ("1d 1m", 86460),
        ("0.1h", 360),
    ],
)
def test_durations(duration, seconds):
    assert Site().create_lease(ask(), "now", duration)["duration"] == seconds


def test_a_start_in_any_zone():
    site = Site()
    then = (site.now + timedelta(hours=2)).astimezone(timezone(timedelta(hours=-7, minutes=-30)))
    for written in (
        then,
        timedelta(hours=2),
        then.isoformat(),
        f"{site.now + timedelta(hours=2):%Y-%m-%d %H:%M:%SZ}",
    ):
        lease = site.create_lease(ask(), written, timedelta(minutes=5))
        assert site.window(lease["id"]) == ("reserved", 120, 125)


@pytest.mark.parametrize(
    ("begins", "duration", "cause"),
    [
        ("2999-01-01T09:00:00", "1h", "start: 2999-01-01T09:00:00 has no time zone"),
        ("2001-01-01T09:00:00Z", "1h", "start: 2001-01-01T09:00:00Z is in the past; it is now 2"),
        ("-5m", "1h", "start: -5m is in the past"),
        ("+-5m", "1h", r"start: \+-5m is in the past"),
        ("tomorrow", "1h", "start: must be now, best-effort, like"),
        ("+soon", "1h", "start: must be seconds, or like 90m"),
        ("9999-12-31T23:00:00Z", "1h", "start: must be under 100 years ahead"),
        ("now", 0, "duration: must be more than zero, not 0"),
        ("now", "0m", "duration: must be more than zero"),
        ("now", -5, "duration: must be more than zero"),
        ("now", "2 weeks", "duration: must be seconds, or like 90m"),
        ("now", True, "duration: must be seconds"),
        ("now", float("nan"), "duration: must be seconds"),
        ("now", 1e30, "duration: must be under 100 years"),
        ("now", None, "duration: is required"),
    ],
)
def test_a_bad_time_is_named(begins, duration, cause):
    site = Site()
    with pytest.raises(errors.InvalidRequest, match=cause):
        site.create_lease(ask(), begins, duration)
    assert site.list_leases() == []


def test_no_time_goes_beyond_the_horizon():
    site = Site(backfill="conservative")
    site.create_lease(ask(gpus=1), "now", "36000d", id="long")
    with pytest.raises(errors.InvalidRequest, match="under 100 years in all"):
        site.extend_lease("long", "36000d")
    starts = [site.create_lease(ask(gpus=1), "best-effort", "36000d")["start"] for _ in range(2)]
    assert starts[0] and starts[1] is None
