"""The two timeouts that PostgreSQL and its driver lack."""

from typing import Any

import psycopg
import sqlalchemy as sa

_END_STALLED_WRITERS = sa.text("""
    SELECT pg_terminate_backend(pid) FROM pg_stat_activity JOIN pg_locks USING (pid)
    WHERE datname = current_database() AND relation = to_regclass('head') AND mode = 'RowShareLock'
      AND state = 'active' AND wait_event_type = 'Client'
      AND query_start < now() - make_interval(secs => :seconds)
""")


class ImpatientConnection(psycopg.Connection[Any]):
    """TCP's own timeouts miss a frozen server, whose kernel goes on acknowledging."""

    patience_s: float | None = None

    def wait(self, *arguments: Any, **options: Any) -> Any:
        options.setdefault("timeout", self.patience_s)
        try:
            return super().wait(*arguments, **options)
        except psycopg.errors._WaitTimeout:
            self.close()
            raise psycopg.OperationalError(f"no answer in {self.patience_s} s") from None


def end_stalled_writers(connection: sa.Connection, seconds: float) -> None:
    """One that froze halfway through a statement is not idle, so the server would wait for ever."""
    connection.execute(_END_STALLED_WRITERS, {"seconds": seconds})
