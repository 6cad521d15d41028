"""Reads what comes from outside, within limits, and names the field that is wrong."""
