"""From the names in a stack to plugins that are ready to run."""
