"""Inputs as users have them, turned into batches whose rows know their origin."""
