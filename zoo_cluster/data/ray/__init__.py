"""Knows the private or versioned parts of Ray Data. Only `datasets` and `parquet` are shipped to the nodes."""
