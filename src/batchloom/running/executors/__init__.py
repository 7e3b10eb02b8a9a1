"""The ways to run a batch, and the ladder that chooses among them."""
