"""Speed and memory beside the stock code. Run them with `make bench`, on an otherwise idle machine."""
