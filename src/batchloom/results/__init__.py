"""Per-row results."""
