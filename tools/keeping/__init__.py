"""Writes the ledger that a release leaves behind, with what it answered from it."""
