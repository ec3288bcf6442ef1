"""Batched permutations and per-sample MLP derivatives for PyTorch, one native call each."""
