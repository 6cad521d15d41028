"""Broadcasts as they are on the wire, which no `Client` has checked."""

import json

FANOUT = "scheduler-capabilities_fanout"


def publish_raw(cloud, *bodies):
    with cloud.broker.connect() as connection:
        producer = connection.Producer()
        for body in bodies:
            producer.publish(
                body, exchange=FANOUT, content_type="application/json", content_encoding="utf-8"
            )


def cast(report):
    return json.dumps({"method": "update_capabilities", "args": {"report": report}})
