"""What a task learns from the training data before any row is extracted."""
