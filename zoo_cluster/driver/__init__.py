"""Runs in a user's process: its link to the controller, its Ray session, and the owner's launcher."""
