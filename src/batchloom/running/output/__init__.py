"""Where finished rows go, and taking up the rows of an earlier run."""
