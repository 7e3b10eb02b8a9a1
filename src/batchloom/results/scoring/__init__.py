"""Metrics: feeding metric objects, and working any metric out again on a slice or a resample of the rows."""
