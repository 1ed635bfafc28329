"""Linux: processes, sockets, folders and limits. Knows nothing of Ray or Spark."""
