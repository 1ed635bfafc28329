"""Runs in a node's Ray processes, and knows the private or versioned parts of Ray."""
