"""What the models are made of: extractor, similarity and head."""
