"""A connection to MariaDB."""

from typing import Any

import pymysql.cursors  # type: ignore[import-untyped]
import sqlalchemy as sa

from scheduler._ledger.databases.connection import ServerConnection


class MariaDBConnection(ServerConnection):
    backend = "mariadb"
    _BEGIN = sa.text("BEGIN")
    _SET_IDLE_LIMIT = "SET idle_transaction_timeout = {}"
    # A replica has another server_id, and a restore creates the table anew.
    _LOCATION = sa.text("""
        SELECT @@server_id, database(), unix_timestamp(max(create_time))
        FROM information_schema.tables WHERE table_schema = database() AND table_name = 'head'
    """)

    def __init__(self, driver: Any, *idle_limits: int) -> None:
        driver.autocommit(True)
        super().__init__(driver, driver._sock.fileno(), *idle_limits)

    def _unbuffered_cursor(self) -> Any:
        return self._driver.cursor(pymysql.cursors.SSCursor)
