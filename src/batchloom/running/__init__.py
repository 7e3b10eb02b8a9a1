"""Batches to results."""
