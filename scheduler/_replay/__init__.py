"""Runs a trace on a simulated fleet, so that stacks or backfilling modes can be compared."""
