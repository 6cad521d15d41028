"""A request's way from a call to its claims."""
