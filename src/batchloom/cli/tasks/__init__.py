"""The tasks of `evaluate` and `predict`: a module for each entry of `TASKS` in `options.py`."""
