"""Says how a model's derivatives will be computed."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from batchops._derivatives.builder import describe
from batchops._derivatives.reading import Reading


@dataclass(frozen=True, repr=False)
class Explanation:
    """What `explain` returns. Printing it shows the layers found and the path chosen."""

    fused: bool
    reason: str | None  # why the model is not fused
    path: str
    layers: tuple[str, ...]
    reread: str | None  # what makes every call read the model again

    def __repr__(self) -> str:
        lines = [self.path if self.fused else f"{self.path}, because {self.reason}", *self.layers]
        if self.reread:
            lines.append(f"read again on every call, because it can use {self.reread}")
        return "\n".join(lines)


def explain(model: Callable[..., Any], *inputs: Tensor) -> Explanation:
    """Reads `model` as the derivative functions would, and refuses the same models."""
    reading = Reading(model, inputs)
    if reading.traced is None:
        path = "through torch.func" if reading.method.transforms else "through autograd"
        return Explanation(False, reading.reason, path, (), reading.unguarded)
    layers = tuple(
        f"  %{index} = {describe(step)}".ljust(40) + f" width {step.width}"
        for index, step in enumerate(reading.traced.program)
    )
    return Explanation(True, None, "fused", layers, reading.unguarded)
