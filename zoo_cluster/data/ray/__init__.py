"""Knows the private or versioned parts of Ray Data."""
