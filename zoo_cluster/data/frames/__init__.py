"""`from_spark` and `to_spark`. Begin with `transfer`. Only `tasks` is shipped to the nodes."""
