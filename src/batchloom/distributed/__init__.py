"""Collectives, and keeping ranks in step."""
