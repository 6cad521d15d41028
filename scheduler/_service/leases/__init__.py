"""A lease's way into the ledger, and its events' way out."""
