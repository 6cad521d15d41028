"""The HTTP API and the dashboard: a thin edge over `Client`."""
