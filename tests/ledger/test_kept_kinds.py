"""The kept ledgers have every kind of record between them, so a new kind needs a new ledger."""

import dataclasses
import typing

import pydantic

from scheduler._ledger import schema
from scheduler._ledger.tables.codec import Codec
from scheduler._ledger.tables.log import LISTS
from scheduler._model.claim import Claim, Origin
from scheduler._model.contact import Contact
from scheduler._model.decision import Decision
from scheduler._model.lease import Event, Lease
from scheduler._model.policy import Policy
from scheduler._model.records import HostRecord
from scheduler._model.workers import WorkerRecord
from tests.support.kept import KEPT, opened

RELEASES = [file.stem for file in KEPT.glob("*.jsonl")]
BODIES = {
    Claim: "SELECT body FROM changes WHERE kind IN ('claimed', 'amended')",
    Contact: "SELECT body FROM contacts",
    Decision: "SELECT body FROM decisions",
    Event: "SELECT body FROM events",
    HostRecord: "SELECT body FROM hosts",
    Lease: "SELECT body FROM changes WHERE kind = 'leases'",
    Origin: "SELECT origin FROM claims",
    Policy: "SELECT body FROM policies",
    WorkerRecord: "SELECT body FROM workers",
}
NEVER_STORED = {
    # A trial stays in memory, and a hold is a part of its lease.
    *("Claim.state=trial", "Claim.state=reserved", "Claim.state=leased"),
    # A report's stamp goes to its contact.
    *("Report.boot_id", "Report.seq"),
    # It is read as affinity.
    "Group.policy=same-rack",
}


def column(query):
    values = []
    for release in RELEASES:
        with opened(release) as database:
            values += [value for (value,) in database.execute(query)]
    return values


def fields_of(kind):
    """Each field's annotation and default."""
    if issubclass(kind, pydantic.BaseModel):
        return {name: (f.annotation, f.default) for name, f in kind.model_fields.items()}
    hints = typing.get_type_hints(kind)
    return {field.name: (hints[field.name], field.default) for field in dataclasses.fields(kind)}


def is_a_record(kind):
    is_a_class = isinstance(kind, type) and not typing.get_origin(kind)
    return is_a_class and (dataclasses.is_dataclass(kind) or issubclass(kind, pydantic.BaseModel))


def possible(kind, field, seen):
    """Each field below a type, and each of a field's few choices."""
    if typing.get_origin(kind) is typing.Literal:
        yield from (f"{field}={choice}" for choice in typing.get_args(kind))
    elif is_a_record(kind) and kind not in seen:
        seen.add(kind)
        for name, (inner, _) in fields_of(kind).items():
            yield f"{kind.__name__}.{name}"
            yield from possible(inner, f"{kind.__name__}.{name}", seen)
    else:
        for inner in typing.get_args(kind):
            yield from possible(inner, field, seen)


def present(value):
    if is_a_record(kind := type(value)):
        for name, (_, default) in fields_of(kind).items():
            if (inner := getattr(value, name)) and inner != default:
                yield f"{kind.__name__}.{name}"
            if isinstance(inner, str):
                yield f"{kind.__name__}.{name}={inner}"
            yield from present(inner)
    elif isinstance(value, dict | list | tuple):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from present(inner)


def test_every_field_of_every_body_has_a_value_somewhere():
    wanted, found = set(), set()
    for kind, query in BODIES.items():
        wanted.update(possible(kind, "", set()))
        found.update(present(list(map(Codec(kind).decode, column(query)))))
    assert wanted - found == NEVER_STORED, "add it to tools/keeping, and run tools/keep-ledger"


def test_so_has_every_column():
    unused = [
        str(one)
        for table in schema.metadata.tables.values()
        for one in table.columns
        if not any(column(f'SELECT "{one.name}" FROM {table}'))
    ]
    assert unused == []


def test_the_log_has_every_kind_of_entry():
    assert set(column("SELECT kind FROM changes")) == {"mark", "policy", *LISTS}
