"""From a batch's outputs back to its rows."""
