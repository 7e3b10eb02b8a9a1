"""One pass over the data, with no model run, that finds what would go wrong."""
