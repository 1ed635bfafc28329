"""Data only: settings, states, facts, snapshots and errors."""
