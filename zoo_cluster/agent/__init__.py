"""Runs on executors, with only the standard library and Ray."""
