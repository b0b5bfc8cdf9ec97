"""Any Optax optimizer, with narrow weights and state."""
