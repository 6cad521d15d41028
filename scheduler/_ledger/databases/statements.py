"""Statements are written in SQLAlchemy Core, and compiled once into what a driver takes.

SQLAlchemy's own way from a statement to its rows costs several times what SQLite's work does.
"""

import functools
import itertools
import json
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import FunctionElement

Statement = sa.ClauseElement
#: For a statement's parameters, by name.
Values = Mapping[str, Any]

_KEYS_IN_A_STATEMENT = 500
#: For each database: its placeholders, and how it tests for a value in a list.
_DIALECTS = {
    "sqlite": ("qmark", "{} IN (SELECT value FROM json_each({}))"),
    "postgresql": ("numeric_dollar", "{} = ANY({})"),
    "mariadb": ("format", "{} IN {}"),
}


class Compiled(NamedTuple):
    sql: str
    #: Puts values in the order of the placeholders.
    arrange: Callable[[Values], Sequence[Any]]


@functools.lru_cache(maxsize=256)
def compiled(statement: Statement, backend: str) -> Compiled:
    """It goes by a statement's identity, so those that run often are made once, as constants."""
    dialect: Callable[..., sa.Dialect] = sa.URL.create(backend).get_dialect()
    compiler = statement.compile(dialect=dialect(paramstyle=_DIALECTS[backend][0]))
    assert isinstance(compiler, SQLCompiler)
    names = compiler.positiontup or []
    pick = operator.itemgetter(*names) if names[1:] else lambda given: [given[n] for n in names]
    fixed = {name: compiler.params[name] for name in names if not compiler.binds[name].required}
    if backend == "sqlite" and "keys" in names:
        return Compiled(
            compiler.string, lambda given: pick({**fixed, "keys": json.dumps(given["keys"])})
        )
    return Compiled(compiler.string, (lambda given: pick({**fixed, **given})) if fixed else pick)


class _Among(FunctionElement[bool]):
    inherit_cache = True


def among(column: sa.ColumnElement[str]) -> sa.ColumnElement[bool]:
    """As `in_`, with the same SQL for any number of keys. It takes its values from `batches`."""
    return _Among(column, sa.bindparam("keys"))


def batches(keys: Iterable[str]) -> Iterator[Values]:
    remaining = iter(keys)
    while batch := list(itertools.islice(remaining, _KEYS_IN_A_STATEMENT)):
        yield {"keys": batch}


@compiles(_Among)
def _render_among(test: _Among, compiler: SQLCompiler, **options: Any) -> str:
    operands = (compiler.process(clause, **options) for clause in test.clauses)
    return _DIALECTS[compiler.dialect.name][1].format(*operands)
