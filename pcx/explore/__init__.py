"""Looking through a run: in a notebook, on a local page, and in a report."""
