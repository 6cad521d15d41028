"""Alembic migrations. Revisions are numbered, so that they can be compared."""
