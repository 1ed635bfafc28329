"""Shipped, and used by every process: settings, the records that travel, their codec, and their sockets."""

RELEASE = "0.2.0"  # both ends of every link must have the same
