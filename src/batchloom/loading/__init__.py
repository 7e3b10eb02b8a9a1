"""Sources of rows, and plans that group them into batches."""
