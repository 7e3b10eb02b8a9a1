"""Losses, totals and metrics."""
