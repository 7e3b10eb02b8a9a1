"""The work of the `check` command."""
