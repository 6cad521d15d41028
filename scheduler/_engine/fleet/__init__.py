"""The fleet as it stands: hosts, what is claimed on them, and columns of both."""
