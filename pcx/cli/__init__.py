"""The command line: parsing and delegation. Heavy imports stay inside the commands."""
