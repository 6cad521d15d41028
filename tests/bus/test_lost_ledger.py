"""A worker whose packets to the database vanish holds up nobody."""

import contextlib

import pytest
import sqlalchemy as sa

from scheduler import errors
from tests.support.relay import Relay
from tests.support.shapes import host, select
from tests.support.waiting import wait_until


@pytest.mark.parametrize("empty", ["postgresql", "mariadb"], indirect=True)
def test_it_takes_no_calls_while_another_can_and_says_why_when_alone(ledger, cloud_on):
    url = sa.make_url(ledger)
    with contextlib.closing(Relay(url.port)) as relay:
        relay.open()
        cloud = cloud_on(url.set(port=relay.port).render_as_string(hide_password=False))
        cloud.seed({"hosts": [host("h")]})
        cut_off = cloud.worker()
        cloud.ledger = ledger
        cloud.configure()
        sound = cloud.worker()

        relay.is_passing.clear()
        # One of these reaches it, and is sent again.
        assert [select(cloud.client)["host"] for _ in range(2)] == ["h", "h"]
        cut_off.wait_for("cannot be used: no answer")

        def gets_none_of_ten():
            turned_away = cut_off.log.count("select_destinations: Unavailable")
            for _ in range(10):
                cloud.client.release(select(cloud.client)["instance_uuid"])
            return cut_off.log.count("select_destinations: Unavailable") == turned_away

        wait_until(gets_none_of_ten)
        sound.terminate()
        sound.wait()
        with pytest.raises(errors.Unavailable, match=r"the ledger at .* no answer"):
            select(cloud.client)

        def is_served():
            with contextlib.suppress(errors.Unavailable):
                return select(cloud.client)

        relay.is_passing.set()
        assert wait_until(is_served)["host"] == "h"
