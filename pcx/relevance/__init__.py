"""Model in, relevance out. The only package that touches hooks and zennit."""
