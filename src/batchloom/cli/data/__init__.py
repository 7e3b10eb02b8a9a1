"""Reading data files as people save them. `sources.open_table` is the way in."""
