"""The reads and writes of each kind of record."""
