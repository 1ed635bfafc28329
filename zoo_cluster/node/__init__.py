"""Shipped to every node: the agent, and all that it starts. Until Ray is there, it has only the standard library."""
