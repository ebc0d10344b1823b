"""The decision methods' part in training: a model that picks options, its lessons and its evaluation."""
