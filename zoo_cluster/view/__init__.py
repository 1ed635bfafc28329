"""Renders snapshots as text, HTML and metrics."""
