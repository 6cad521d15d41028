"""Workers of the last release keep serving on the upgraded ledger, or else are shut out."""

import contextlib
import json
import shutil
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from scheduler import errors
from scheduler._ledger import schema, upgrade
from scheduler._ledger.databases import database
from scheduler._ledger.databases.database import Database
from tests.support.ledgers import contents, execute, fill, migrate
from tests.support.shapes import ROOT, ask, free, host, select, start

#: The format of the last release, whose workers may still be running.
LAST_RELEASED = 4
NEXT = schema.FORMAT + 1


@pytest.fixture
def next_migration(tmp_path, monkeypatch):
    """Makes up the migration to the format NEXT."""

    def write(steps):
        folder = shutil.copytree(ROOT / "scheduler/_ledger/migrations", tmp_path / "migrations")
        (folder / "versions/next.py").write_text(
            "import sqlalchemy as sa\n"
            "from alembic import op\n"
            "from scheduler._ledger.migrations.tables import *\n"
            f"revision, down_revision = '{NEXT:04}', '{schema.FORMAT:04}'\n"
            f"def upgrade():\n{textwrap.indent(textwrap.dedent(steps), '    ')}\n"
        )
        monkeypatch.setattr(upgrade, "_MIGRATIONS", str(folder))

    return write


@contextlib.contextmanager
def before_each_statement(action):
    def listener(connection, cursor, statement, *_):
        action(statement.strip())

    sa.event.listen(sa.Engine, "before_cursor_execute", listener)
    try:
        yield
    finally:
        sa.event.remove(sa.Engine, "before_cursor_execute", listener)


def tables_of(url):
    tables = sa.MetaData()
    with contextlib.closing(Database(url)) as opened, opened.connect() as connection:
        tables.reflect(connection)
    return tables.tables


def rules_of(table):
    """Whatever can refuse a row."""
    unique = [index for index in table.indexes if index.unique]
    return {
        (type(rule).__name__, *rule.columns.keys(), str(getattr(rule, "sqltext", "")))
        for rule in (*table.constraints, *unique)
    }


def holds_as_much(new, old):
    if isinstance(new, sa.VARCHAR) and isinstance(old, sa.VARCHAR):
        return new.length >= old.length and new.collation == old.collation
    return repr(new) == repr(old)


def breaks(url, released, newest):
    """What the migrations between two formats would break for workers of the first."""
    migrate(url, to=released)
    before = tables_of(url)
    migrate(url, to=newest)
    after = tables_of(url)
    if execute(url, "SELECT oldest_usable_format FROM head")[0][0] > released:
        yield "shuts them out"
    yield from (f"drops {name}" for name in before.keys() - after.keys())
    for name in before.keys() & after.keys():
        old, new = before[name].columns, after[name].columns
        if rules_of(after[name]) - rules_of(before[name]):
            yield f"constrains {name}"
        yield from (f"drops {column}" for column in old if column.name not in new)
        for column in new:
            if (was := old.get(column.name)) is None:
                if not (column.nullable or column.server_default):
                    yield f"requires {column}"
            elif column.nullable != was.nullable or not holds_as_much(column.type, was.type):
                yield f"changes {column}"


def test_the_last_release_is_shut_out_and_none_of_its_tables_is_narrowed(empty):
    """Its workers would lose the texts that claims share."""
    assert list(breaks(empty, LAST_RELEASED, schema.FORMAT)) == ["shuts them out"]


@pytest.mark.parametrize(
    ("step", "broken"),
    [
        ("op.rename_table('hosts', 'nodes')", ["drops hosts"]),
        ("op.execute('UPDATE head SET oldest_usable_format = 99')", ["shuts them out"]),
        ("claims.drop_column('move')", ["drops claims.move"]),
        ("claims.alter_column('move', new_column_name='end')", ["drops claims.move"]),
        ("claims.alter_column('host', type_=sa.String(64))", ["changes claims.host"]),
        ("claims.alter_column('revision', type_=sa.Integer)", ["changes claims.revision"]),
        ("claims.alter_column('move', nullable=False)", ["changes claims.move"]),
        ("claims.add_column(sa.Column('cell', NAME, nullable=False))", ["requires claims.cell"]),
        ("claims.create_index('one', ['host'], unique=True)", ["constrains claims"]),
        ("claims.create_check_constraint('late', 'revision > 0')", ["constrains claims"]),
        ("claims.alter_column('state', type_=NAME)", []),
        ("claims.add_column(sa.Column('cell', NAME))", []),
    ],
)
def test_a_migration_that_would_is_caught(sqlite_ledger, next_migration, step, broken):
    next_migration(f"with op.batch_alter_table('claims') as claims: {step}")
    assert list(breaks(sqlite_ledger, schema.FORMAT, NEXT)) == broken


ADDITIONS = """
    create("quotas", sa.Column("project_id", NAME, primary_key=True))
    add_column("claims", sa.Column("cell", NAME, nullable=False, server_default="one"))
    add_column("hosts", sa.Column("cell", NAME))
    add_column("head", sa.Column("cell", NAME))
    add_index("claims_by_cell", "claims", "cell")
"""


def write_as_the_next_release(url):
    """Adds keys to every body, and logs a revision that holds only a new kind of entry."""
    for table in schema.metadata.tables.values():
        for name in {"body", "origin"} & set(table.columns.keys()):
            for (body,) in execute(url, f"SELECT {name} FROM {table} WHERE {name} LIKE '{{%'"):
                value = json.loads(body)
                for key in value.keys() & {"report", "declared", "instance"}:
                    value[key]["later"] = 1
                rewrite = f"UPDATE {table} SET {name} = :new WHERE {name} = :old"
                execute(url, rewrite, old=body, new=json.dumps(value | {"later": {"a": 1}}))
    execute(url, "INSERT INTO changes SELECT revision + 1, 0, 'mark', 'later' FROM head")
    execute(url, "INSERT INTO changes SELECT revision + 1, 1, 'quotas', '[]' FROM head")
    execute(url, "UPDATE head SET revision = revision + 1")


def test_this_release_serves_through_and_after_the_next_ones_migration(
    ledger, connect, next_migration
):
    next_migration(ADDITIONS)
    busy, asleep = connect(ledger), connect(ledger)
    asleep.list_hosts()
    fill(busy)
    busy.apply({"hosts": [host("big", vcpus=10**6, ram=10**9)]})
    answered, has_begun, has_ended = [], threading.Event(), threading.Event()

    def keep_claiming():
        while not has_ended.is_set():
            answered.append(select(busy, force_hosts=["big"])["claim_id"])
            has_begun.set()
            has_ended.wait(0.01)  # SQLite's lock has no queue

    with ThreadPoolExecutor() as pool:
        claiming = pool.submit(keep_claiming)
        try:
            assert has_begun.wait(60)
            assert migrate(ledger, to=NEXT) == (schema.FORMAT, NEXT)
        finally:
            has_ended.set()
        claiming.result()
    assert {claim["claim_id"] for claim in busy.list_claims("big")} == set(answered)

    before = contents(busy)
    write_as_the_next_release(ledger)
    restarted = connect(ledger)
    assert contents(busy) == contents(asleep) == contents(restarted) == before
    start(busy, "after", gpus=1)
    asleep.begin_move("running", ask(gpus=2))
    restarted.end_lease("active")
    restarted.update_capabilities(host("node", gpus=1))
    asleep.create_flavor("m2", {"vcpus": 2})
    assert free(busy, "node") == 1
    assert contents(busy) == contents(asleep) == contents(restarted)


def test_an_upgrade_may_be_interrupted_at_any_step(empty, connect):
    done, steps_in_this_run = set(), []

    def interrupt_after_a_new_step(statement):
        if steps_in_this_run:
            steps_in_this_run.clear()
            raise KeyboardInterrupt
        if statement.startswith(("CREATE", "ALTER", "INSERT", "UPDATE")) and statement not in done:
            done.add(statement)
            steps_in_this_run.append(statement)

    interruptions = 0
    with before_each_statement(interrupt_after_a_new_step):
        while True:
            with contextlib.suppress(KeyboardInterrupt):
                migrate(empty)
                break
            interruptions += 1
    assert interruptions > 20
    with contextlib.closing(Database(empty)) as opened, opened.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), schema.metadata) == []
    assert execute(empty, "SELECT count(*) FROM head, outbox") == [(1,)]
    fill(connect(empty))


@pytest.mark.parametrize("number", [1, 3])
def test_a_ledger_from_before_the_first_release_is_refused_and_left_as_it_is(
    empty, connect, number
):
    def snapshot():
        tables = tables_of(empty).items()
        return {n: (t.columns.keys(), execute(empty, f"SELECT * FROM {n}")) for n, t in tables}

    migrate(empty, to=4)
    execute(empty, f"UPDATE alembic_version SET version_num = '{number:04}'")
    execute(empty, f"UPDATE head SET oldest_usable_format = {number}")
    before = snapshot()
    for use in migrate, lambda url: connect(url).list_hosts():
        with pytest.raises(errors.Unavailable, match=f"format is {number}, from before the first"):
            use(empty)
    assert snapshot() == before


def test_a_second_upgrade_waits_for_the_first(empty, monkeypatch):
    monkeypatch.setattr(database, "_LOCK_WAIT_S", 1)
    monkeypatch.setattr(upgrade, "_ONE_AT_A_TIME", contextlib.nullcontext())
    has_tried = []

    def second_upgrade(statement):
        if statement.startswith("ALTER") and not has_tried:
            has_tried.append(True)
            with pytest.raises(errors.Unavailable, match=r"lock|another upgrade"):
                migrate(empty)

    with before_each_statement(second_upgrade):
        assert migrate(empty) == (0, schema.FORMAT)
    assert has_tried
