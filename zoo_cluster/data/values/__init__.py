"""Keeps each value and its type on the way between Spark, Arrow, NumPy and pandas. All of it is shipped.

The rule is the same everywhere: a value arrives unchanged, or a ConfigError names its column.

- `schemas`: Spark's types as Arrow's, and back.
- `conversion`: a table in the types that a schema asks for.
- `batches`: one call of a user's function. `arrays` makes its NumPy arrays and reads its results, and `restoring`
  gives those their types back.
- `nested`: lists, maps, structs, tensors and vectors, for all of them.
"""
