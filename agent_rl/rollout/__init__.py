"""The host loop between agents and environments."""
