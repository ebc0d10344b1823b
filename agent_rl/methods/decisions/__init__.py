"""Decision models: an agent's actions as multiple-choice questions, and who answers them."""
