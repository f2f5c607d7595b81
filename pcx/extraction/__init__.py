"""From a model and data to a store of concept vectors."""
