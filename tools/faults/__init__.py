"""What `tools/chaos` runs. docs/faults.md describes it."""
