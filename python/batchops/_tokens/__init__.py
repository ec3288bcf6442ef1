"""Importing this package registers the rules that torch needs for the token ops."""

from batchops._tokens import rules

__all__ = ["rules"]
