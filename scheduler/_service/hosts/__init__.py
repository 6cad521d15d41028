"""A report's way into the ledger, and a mirror's."""
