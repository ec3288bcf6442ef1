"""Says how a model's derivatives will be computed."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from batchops._derivatives.builder import describe
from batchops._derivatives.program import Linear, Parameter, Step
from batchops._derivatives.reading import Reading
from batchops._derivatives.trace import Traced


@dataclass(frozen=True)
class Explanation:
    """What `explain` returns. `str` gives the report that it prints."""

    fused: bool
    reason: str | None  # why the model is not fused
    path: str = field(repr=False)
    layers: tuple[str, ...] = field(repr=False)
    reread: str | None = field(repr=False)  # what makes every call read the model again

    def __str__(self) -> str:
        lines = [self.path if self.fused else f"{self.path}, because {self.reason}", *self.layers]
        if self.reread:
            lines.append(f"read again on every call, because it can use {self.reread}")
        return "\n".join(lines)


def _fused_layers(traced: Traced, reading: Reading) -> tuple[str, ...]:
    tape, numbers = traced.trace.tape, traced.replay.wanted[len(traced.trace.contexts) :]
    names = {
        id(tensor): f"{prefix}.{name}".lstrip(".")
        for module, prefix in reading.reach.modules.values()
        for name, tensor in (*module._parameters.items(), *module._buffers.items())
    }

    def tensors_of(step: Step) -> str:
        if not isinstance(step, (Linear, Parameter)):
            return ""
        number = numbers[step.weight if isinstance(step, Linear) else step.index]
        sources = [id(tape.tensors[source]) for source in tape.replay([number]).sources]
        return ", ".join(names[source] for source in sources if source in names)

    return tuple(
        f"{f'  %{index} = {describe(step)}':40} width {step.width:<5} {tensors_of(step)}".rstrip()
        for index, step in enumerate(traced.program)
    )


def _modules(reading: Reading) -> tuple[str, ...]:
    def is_layer(module: nn.Module) -> bool:
        return not module._modules or bool(module._parameters)

    return tuple(
        f"  {name or 'model'}: {type(module).__name__}({module.extra_repr()})"
        for prefix, outermost in reading.reach.outermost_modules().items()
        for name, module in outermost.named_modules(prefix=prefix)
        if is_layer(module)
    )


def explain(model: Callable[..., Any], *inputs: Tensor, quiet: bool = False) -> Explanation:
    """Prints the layers found and the path chosen, unless `quiet`, and returns them.

    It reads `model` as the derivative functions would, and refuses the same models.
    """
    reading = Reading(model, inputs)
    if reading.traced is None:
        path = "through torch.func" if reading.method.transforms else "through autograd"
        found = Explanation(False, reading.reason, path, _modules(reading), reading.unguarded)
    else:
        layers = _fused_layers(reading.traced, reading)
        found = Explanation(True, None, "fused", layers, reading.unguarded)
    if not quiet:
        print(found)
    return found
