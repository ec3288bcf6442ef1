"""Writes the flat list of steps that csrc/module/guards.cpp checks on every call."""

import weakref
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from batchops._C import Guards, Op

ABSENT: Any = object()  # stands for an empty slot


class GuardWriter:
    """Steps over numbered slots, of which the first hold a call's arguments."""

    def __init__(self, arguments: int) -> None:
        self._arguments = self._slots = arguments
        self._steps: list[tuple[Op, int, Any]] = []
        self._described: set[tuple[int, str]] = set()
        self.distinct: list[int] = []  # slots that must hold different objects

    def __len__(self) -> int:
        return len(self._steps)

    def load(self, op: Op, source: int = 0, operand: Any = None, count: int = 1) -> int:
        """Adds a step that fills `count` new slots, and returns the first."""
        self._steps.append((op, source, operand))
        self._slots += count
        return self._slots - count

    def test(self, op: Op, source: int, operand: Any = None) -> None:
        self._steps.append((op, source, operand))

    def test_type(self, source: int, value: object) -> None:
        self.test(Op.HAS_TYPE, source, weakref.ref(type(value)))

    def elements(self, source: int, count: int) -> range:
        first = self.load(Op.ELEMENTS, source, count, count)
        return range(first, first + count)

    def values(self, source: int, keys: Sequence[object]) -> range:
        first = self.load(Op.VALUES, source, tuple(keys), len(keys))
        return range(first, first + len(keys))

    def test_tensor(
        self, source: int, tensor: Tensor, facts: Sequence[str] = ("shape", "dtype", "device")
    ) -> None:
        for fact in facts:
            if (source, fact) not in self._described:
                self._described.add((source, fact))
                self.test(Op.EQUALS, self.load(Op.ATTRIBUTE, source, fact), getattr(tensor, fact))

    def test_contents(self, source: int, tensor: Tensor) -> None:
        self.test_tensor(source, tensor, ["dtype"])
        self.test(Op.EQUALS, self.load(Op.APPLY, source, Tensor.tolist), tensor.tolist())

    def finish(self, fetched: Sequence[int]) -> Guards:
        return Guards(self._arguments, self._steps, self.distinct, list(fetched))
