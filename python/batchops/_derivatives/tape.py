"""Replays what a model computes from its own tensors alone, such as a normalised weight."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from batchops._derivatives.nested import collect, substitute


@dataclass(frozen=True)
class Ref:
    """The tensor with this number on a tape."""

    index: int


@dataclass(frozen=True)
class _Call:
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: range


class Replay:
    """Computes some of a tape's tensors again, from the outside tensors that they come from."""

    def __init__(self, calls: Sequence[_Call], wanted: Sequence[int]) -> None:
        needed = set(wanted)
        self.calls: list[_Call] = []
        for call in reversed(calls):
            if not needed.isdisjoint(call.results):
                self.calls.insert(0, call)
                needed.difference_update(call.results)
                needed.update(ref.index for ref in collect((call.args, call.kwargs), Ref))
        self.sources = sorted(needed)
        self.wanted = wanted

    def __call__(self, sources: Sequence[Tensor]) -> list[Tensor]:
        values = dict(zip(self.sources, sources, strict=True))

        def fetch(ref: Ref) -> Tensor:
            return values[ref.index]

        for call in self.calls:
            args = substitute(call.args, Ref, fetch)
            result = call.function(*args, **substitute(call.kwargs, Ref, fetch))
            results = [result] if isinstance(result, Tensor) else collect(result)
            values.update(zip(call.results, results, strict=True))
        return [values[index] for index in self.wanted]


class Tape:
    """Numbers the tensors that do not depend on the inputs, and records the calls among them."""

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self._numbers: dict[int, int] = {}
        self._calls: list[_Call] = []

    def number(self, tensor: Tensor) -> int:
        if id(tensor) not in self._numbers:
            self._numbers[id(tensor)] = len(self.tensors)
            self.tensors.append(tensor)
        return self._numbers[id(tensor)]

    def run(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        recorded = substitute((args, kwargs), Tensor, lambda tensor: Ref(self.number(tensor)))
        result = function(*args, **kwargs)
        results = collect(result)
        # A call like `.to(x.device)` hands back its argument for as long as the guards hold.
        if results and not (isinstance(result, Tensor) and id(result) in self._numbers):
            numbers = range(len(self.tensors), len(self.tensors) + len(results))
            for tensor, number in zip(results, numbers, strict=True):
                self._numbers.setdefault(id(tensor), number)  # an argument keeps its number
            self.tensors += results
            args, kwargs = substitute(recorded, np.ndarray, np.copy)
            self._calls.append(_Call(function, args, kwargs, numbers))
        return result

    def freeze(self, tensor: Tensor) -> None:
        """Records a copy of a tensor that was made by no call that can be replayed."""
        if id(tensor) not in self._numbers:
            array, number = tensor.cpu().numpy().copy(), self.number(tensor)
            self._calls.append(
                _Call(torch.tensor, (array,), {"device": tensor.device}, range(number, number + 1))
            )

    def replay(self, wanted: Sequence[int]) -> Replay:
        return Replay(self._calls, wanted)
