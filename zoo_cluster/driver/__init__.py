"""Runs on the driver: the controller and what it talks to."""
