"""What every run needs around its method: set-up, the loop, evaluation, records and studies."""
