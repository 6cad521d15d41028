"""What migrations share. Since old ones use it, nothing here may change its meaning."""

from typing import Any

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects import mysql

NAME = sa.String(255)
BODY = sa.Text().with_variant(mysql.LONGTEXT(), "mysql", "mariadb")


def create(table: str, *columns: sa.Column[Any]) -> sa.Table:
    # MariaDB's default collation would take "GPU01", "gpu01" and "gpu01 " for one name.
    options: dict[str, Any] = {
        f"{dialect}_{option}": value
        for dialect in ("mysql", "mariadb")
        for option, value in (
            ("engine", "InnoDB"),
            ("charset", "utf8mb4"),
            ("collate", "utf8mb4_nopad_bin"),
        )
    }
    return op.create_table(table, *columns, **options)
