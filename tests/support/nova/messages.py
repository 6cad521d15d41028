"""Messages that Nova 34 sent, and changes to them."""

import json
from datetime import UTC, datetime

from tests.support.shapes import ROOT

_LINES = (ROOT / "tests/cases/nova_messages.jsonl").read_text().splitlines()
_CAPTURED = {json.loads(line)["name"]: line for line in _LINES}
DATA = "nova_object.data"


def captured(name):
    return json.loads(_CAPTURED[name])


def call_of(name, instances=None, specs=None, image=None, **fields):
    """The context and the arguments, as if it were sent now. `fields` are its RequestSpec's."""
    message = captured(name)["message"]
    context = {
        k.removeprefix("_context_"): v for k, v in message.items() if k.startswith("_context_")
    }
    context["timestamp"] = datetime.now(UTC).replace(tzinfo=None).isoformat()
    arguments = message["args"]
    if "spec_obj" in arguments:
        spec = arguments["spec_obj"][DATA]
        spec["flavor"][DATA]["extra_specs"] |= specs or {}
        spec["image"][DATA]["properties"][DATA] |= image or {}
        spec |= fields
        arguments["instance_uuids"] = instances or arguments["instance_uuids"]
    return context, arguments
