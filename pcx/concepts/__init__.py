"""Looking into a fitted run: its concepts, its strategies, and one prediction."""
