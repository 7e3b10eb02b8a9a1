"""The name under which `loading` imports it."""

from batchloom.batching.collator import PreparedTable

__all__ = ["PreparedTable"]
