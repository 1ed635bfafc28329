"""Ray's API server and dashboard agents, each started when something first calls it."""
