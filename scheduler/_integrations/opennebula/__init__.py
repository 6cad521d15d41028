"""Schedules an unmodified OpenNebula, through its XML-RPC API."""
