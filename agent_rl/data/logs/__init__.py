"""Reads any agent's logs as episodes. `interface` says how to add a format."""
