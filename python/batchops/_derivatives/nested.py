"""Finds and replaces things among nested arguments."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def substitute(value: Any, kind: type, replace: Callable[[Any], Any]) -> Any:
    """A copy of nested arguments, with everything of one type replaced."""
    if isinstance(value, kind):
        return replace(value)
    if isinstance(value, (list, tuple)) and not isinstance(value, torch.Size):
        parts = [substitute(part, kind, replace) for part in value]
        return parts if isinstance(value, list) else tuple(parts)
    if isinstance(value, dict):
        return {key: substitute(part, kind, replace) for key, part in value.items()}
    return value


def collect(value: Any, kind: type = Tensor) -> list[Any]:
    found: list[Any] = []
    substitute(value, kind, found.append)
    return found
