"""What a concept is, told by the stored samples that use it."""
