"""Shipped, and used by every process: settings, the records that travel, their codec, and their sockets."""
