"""A model with its settings: `ConceptModel`, the tasks, and models by name."""
