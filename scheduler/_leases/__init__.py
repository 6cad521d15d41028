"""The calendar and the queue. Like the engine, they have no I/O, clock or threads."""
