"""Runs a trace against a stack on a simulated fleet, so that stacks can be compared."""
