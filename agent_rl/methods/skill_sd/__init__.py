"""Skills: what writes them, the bank that keeps and picks them, and whether they help."""
