"""Rows between Spark and Ray.

| Folder | Topic | Shipped to the nodes |
|---|---|---|
| `frames/` | `from_spark` and `to_spark` | `tasks` |
| `streaming/` | `map_batches` | `task` and `actor` |
| `values/` | types and values in Spark, Arrow, NumPy and pandas | all |
| `ray/` | the private parts of Ray Data | `datasets` and `parquet` |

The rest runs in the user's process. No row passes through that one: it sees only the names of blocks, and leases.
"""
