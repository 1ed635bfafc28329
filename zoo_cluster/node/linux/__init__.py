"""Linux: processes, folders and limits. Knows nothing of Ray or Spark."""
