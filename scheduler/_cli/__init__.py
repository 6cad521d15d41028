"""The `scheduler` command. Modules here import the rest late, so that `--help` is quick."""
