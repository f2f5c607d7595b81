"""What a fit adds to a store: calibrated prototypes, verdicts, notes and a summary."""
