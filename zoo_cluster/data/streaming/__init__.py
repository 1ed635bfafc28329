"""`map_batches`. Begin with `service`. Only `task` and `actor` are shipped to the nodes."""
