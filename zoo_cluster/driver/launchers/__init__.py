"""Runs in the owner's process. Launchers place agents on executors, and report what the Spark application has."""
