"""Runs in a user's process, and knows the private or versioned parts of Ray's driver."""
