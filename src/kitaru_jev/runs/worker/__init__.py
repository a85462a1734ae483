"""The resident Kitaru worker, which executes evaluator tasks in its own process."""
