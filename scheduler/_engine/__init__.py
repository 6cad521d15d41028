"""Decides where instances go. No I/O, clock, configuration or threads."""
