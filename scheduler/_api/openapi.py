"""The OpenAPI document of the calls."""

import importlib.metadata

from pydantic import TypeAdapter
from pydantic.json_schema import models_json_schema

from scheduler._api.failures import STATUSES
from scheduler._api.operations import LARGEST_PAGE, OPERATIONS, PAGE, Operation, types_of
from scheduler._client import Json
from scheduler._model import results

_SCHEMAS = "#/components/schemas/"
_LIMIT = {"type": "integer", "minimum": 1, "maximum": LARGEST_PAGE, "default": PAGE}
_CURSOR = {
    "type": ["string", "integer", "null"],
    "description": "Pass it as `after` for the next page. It is null on the last, "
    "and for a call that takes no `after`.",
}
_REPLACED = results.Mark.SUMMED, results.Mark.COUNTED
_SCALARS = {"string", "integer", "number", "boolean", "null"}


def document(needs_token: bool) -> Json:
    _, found = models_json_schema(
        [(one.declaration.arguments, "validation") for one in OPERATIONS.values()],
        ref_template=_SCHEMAS + "{model}",
    )
    answers, results_named = _answers()
    schemas = found["$defs"] | results_named
    for name, operation in OPERATIONS.items():
        schemas[name]["required"] = operation.required
        for argument in schemas[name]["properties"].values():
            if argument.keys() <= {"title", "default"}:  # the call checks it, with its own errors
                argument |= {"type": "object", "description": "As in a fleet file."}
                argument.pop("default", None)
        if operation.declaration.paged_by:
            schemas[name]["properties"]["limit"] = _LIMIT
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "aggregate-scheduler",
            "version": importlib.metadata.version("aggregate-scheduler"),
        },
        "security": [{"token": []}] if needs_token else [],
        "paths": {
            f"/v1/{name}": {
                m.lower(): _described(one, m, schemas[name], answers[name]) for m in one.methods
            }
            for name, one in OPERATIONS.items()
        },
        "components": {
            "schemas": schemas,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def _described(operation: Operation, method: str, arguments: Json, schema: Json) -> Json:
    name, answer = operation.name, {"description": "The answer."}
    schema = _object(items=schema, next=_CURSOR) if operation.lists else schema
    success = {"200": answer | _of(schema)} if operation.declaration.result else {"204": answer}
    described = {
        "operationId": name if method == operation.methods[0] else f"{name}_by_post",
        "summary": operation.summary,
        "description": f"Its default access rule is `{operation.declaration.rule}`.",
        "responses": success | {"default": {"description": "A failure."} | _of(_named("Failure"))},
    }
    if method == "POST":
        return described | {"requestBody": {"required": True} | _of(_named(name))}
    parameters = [
        {"name": key, "in": "query", "required": key in operation.required} | _in_a_query(schema)
        for key, schema in arguments["properties"].items()
    ]
    return described | {"parameters": parameters}


def _in_a_query(schema: Json) -> Json:
    return {"schema": schema} if types_of(schema) <= _SCALARS else _of(schema)


def _answers() -> tuple[Json, Json]:
    """The schema of each call's result, and the schemas that those name."""
    kinds = {name: one.declaration.result for name, one in OPERATIONS.items()}
    found, named = TypeAdapter.json_schemas(
        [(name, "serialization", TypeAdapter(kind)) for name, kind in kinds.items()],
        ref_template=_SCHEMAS + "{model}",
    )
    for name, schema in named["$defs"].items():
        # What an end user may not get cannot be required.
        if marks := results.marks_of(getattr(results, name)):
            kept = {key for key, (mark, _) in marks.items() if mark not in _REPLACED}
            schema["required"] = [key for key in schema["required"] if key in kept]
    named["$defs"]["Error"]["properties"]["code"]["enum"] = sorted(STATUSES)
    return {name: schema for (name, _), schema in found.items()}, named["$defs"]


def _object(**properties: object) -> Json:
    return {"type": "object", "properties": properties, "required": list(properties)}


def _named(schema: str) -> Json:
    return {"$ref": _SCHEMAS + schema}


def _of(schema: Json) -> Json:
    return {"content": {"application/json": {"schema": schema}}}
