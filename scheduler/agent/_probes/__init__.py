"""The built-in probes. Like any other, each is found through its entry point."""
