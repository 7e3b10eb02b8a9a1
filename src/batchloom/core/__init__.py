"""Ragged columns, the tree walker and errors."""
