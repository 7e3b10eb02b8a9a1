"""The name under which `loading` imports it."""

from batchloom.batching.fast_path import NotPlainError

__all__ = ["NotPlainError"]
