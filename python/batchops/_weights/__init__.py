"""Shuffling every weight of a model in one call, and undoing it."""
