"""The one trainer, and what it does between epochs."""
