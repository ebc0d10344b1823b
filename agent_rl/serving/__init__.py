"""Three chat APIs over our sampler: for a user's harness in training, and for `agent-rl serve`."""
