"""A connection to MariaDB."""

from typing import Any

import pymysql.cursors  # type: ignore[import-untyped]
import sqlalchemy as sa

from scheduler._ledger.databases.connection import Connection


class MariaDBConnection(Connection):
    backend = "mariadb"
    _BEGIN = sa.text("BEGIN")

    def __init__(self, driver: Any) -> None:
        driver.autocommit(True)
        super().__init__(driver)

    def _unbuffered_cursor(self) -> Any:
        return self._driver.cursor(pymysql.cursors.SSCursor)
