"""Typed values, parsed and checked once at the edge."""
