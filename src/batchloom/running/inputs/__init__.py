"""From the data to batches that are ready to run."""
