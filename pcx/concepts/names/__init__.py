"""Names for factors and findings, from a model that embeds both pictures and words."""
