"""Importing this package registers the rules that torch needs for the permutation ops."""

from batchops._permutations import batching, fakes

__all__ = ["batching", "fakes"]
