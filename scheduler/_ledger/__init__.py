"""The SQL database that settles who gets what. Every worker on a bus shares one."""
