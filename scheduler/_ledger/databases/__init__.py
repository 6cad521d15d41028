"""Makes SQLite, PostgreSQL and MariaDB lock, wait and fail alike. `database` is the way in."""
