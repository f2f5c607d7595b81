"""Results in, figures out. Nothing here runs a model or calls `show`."""
