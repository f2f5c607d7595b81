"""Local and global explanations of a model with built-in prototypes."""
