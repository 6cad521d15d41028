"""The cluster as this process knows it, and proposals to change it."""
