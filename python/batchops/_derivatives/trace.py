"""Runs a model on symbols to get its layer program."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from batchops._derivatives import rules_composite, rules_tensor  # noqa: F401  (they fill RULES)
from batchops._derivatives.blanks import Blanks
from batchops._derivatives.effects import Effects, is_plain, locate, name_of
from batchops._derivatives.exact import EXACT
from batchops._derivatives.nested import collect
from batchops._derivatives.program import MAX_STEPS, Program
from batchops._derivatives.reach import Reach
from batchops._derivatives.rules import IN_PLACE, RULES, spellings
from batchops._derivatives.rules_turned import Turned, apply_turned
from batchops._derivatives.symbols import Symbol, Trace, Unfusable
from batchops._derivatives.tape import Replay
from batchops._derivatives.uniform import note_uniform

_FACTS = ("shape", "size", "dim", "ndim", "numel", "__len__", "dtype", "device", "is_cuda")
_DESCRIBES = {function for name in _FACTS for function in spellings(name)}
_CHANGES = (Tensor.requires_grad_, Tensor.register_hook, Tensor.backward, Tensor.detach_)
_REATTACH = {Tensor.clone, Tensor.requires_grad_, Tensor.requires_grad.__set__}  # type: ignore[attr-defined]
_INDEXES = (Tensor.__getitem__, Tensor.__setitem__)
_ALIASES = {"axis": "dim", "keepdims": "keepdim"}
Operands = Callable[[Sequence[Tensor], Sequence[Tensor]], tuple[list[Tensor], list[Tensor]]]


@dataclass
class Traced:
    program: Program
    replay: Replay  # gives the program's extra inputs, then its parameters
    trace: Trace

    def operands(self) -> Operands:
        """A function from a call's inputs and the model's tensors to those of the program."""
        replay, contexts, dtype = self.replay, len(self.trace.contexts), self.trace.dtype

        def operands(
            inputs: Sequence[Tensor], tensors: Sequence[Tensor]
        ) -> tuple[list[Tensor], list[Tensor]]:
            values = replay(tensors)
            converted = [x if x.dtype is dtype else x.to(dtype) for x in inputs]
            return converted + values[:contexts], values[contexts:]

        return operands


class _Tracer(TorchFunctionMode):
    def __init__(self, trace: Trace, reach: Reach, effects: Effects) -> None:
        super().__init__()
        self.trace, self.reach, self.effects = trace, reach, effects
        self.blanks = Blanks(trace)
        self.failure: str | None = None  # kept here, since the model may swallow the exception

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return self._apply(func, args, kwargs or {})
        except Exception as error:
            why = error if isinstance(error, Unfusable) else "this form of it has no kernel"
            self.failure = self.failure or f"{locate(func, self.reach.modules)}: {why}"
            raise Unfusable(self.failure) from error

    def _apply(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func is torch._C._set_grad_enabled:
            return func(*args, **kwargs)
        if not torch.is_grad_enabled():
            raise Unfusable("it runs under no_grad or in a custom autograd.Function")
        if torch.is_autocast_enabled(self.trace.device.type):
            raise Unfusable("it runs under the model's own autocast")
        if func in _INDEXES or func in IN_PLACE:
            self.blanks.promote(args[0])
        args, kwargs = self.blanks.replace((args, kwargs))
        tensors = collect((args, kwargs))
        result = self._apply_to(tensors, func, args, kwargs)
        if self.effects.reads_values:  # a rule may too, when a number is given as a tensor
            self.trace.unguarded = self.trace.unguarded or f"the result of {name_of(func)}"
        if func not in _DESCRIBES:
            self.blanks.note(func, tensors, result)
            note_uniform(self.trace, func, args, kwargs, result)
        return result

    def _apply_to(self, tensors: list[Tensor], func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        constants = [tensor for tensor in tensors if not isinstance(tensor, Symbol)]
        for tensor in constants:
            if not is_plain(tensor) or not (tensor.is_cpu or tensor.device == self.trace.device):
                raise Unfusable("it takes a tensor that is not a plain, dense one on its device")
            if tensor.dtype != torch.bfloat16 and any(tensor is t for t in self.effects.literals):
                self.trace.tape.freeze(tensor)
        if len(constants) == len(tensors):
            return self._apply_to_constants(func, args, kwargs, constants)
        if func not in _REATTACH and any(isinstance(x, Symbol) and x.detached for x in tensors):
            raise Unfusable("it takes a detached tensor")
        kwargs = {_ALIASES.get(key, key): value for key, value in kwargs.items()}
        if any(isinstance(x, Turned) for x in tensors):
            return apply_turned(func, args, kwargs)
        if func not in RULES:
            raise Unfusable("it has no fused kernel")
        return RULES[func](*args, **kwargs)

    def _apply_to_constants(
        self, func: Any, args: Any, kwargs: dict[str, Any], tensors: list[Tensor]
    ) -> Any:
        if func in _CHANGES or getattr(func, "__name__", "") == "__set__":
            raise Unfusable("it changes a tensor")
        self.trace.described += tensors
        result = self.trace.tape.run(EXACT.get(func, func), *args, **kwargs)
        if self.effects.writes:
            raise Unfusable("it writes to a tensor that does not depend on the inputs")
        self.effects.reads_values |= (
            bool(tensors) and not collect(result) and func not in _DESCRIBES
        )
        return result


def _output_cells(output: Any, trace: Trace) -> Any:
    parts = output if isinstance(output, (tuple, list)) and output else [output]
    for part in parts:
        if isinstance(part, Turned):
            raise Unfusable("its output does not have its inputs' batch shape")
        if not isinstance(part, Symbol) or part.detached or part.cells.size == 0:
            raise Unfusable("its output does not depend on its inputs")
        if part.batch != trace.batch:
            trace.depends_on_batch = True
            if math.prod(trace.batch) != 1:
                raise Unfusable("its output does not have its inputs' batch shape")
    return np.concatenate([part.cells.ravel() for part in parts])


def trace_model(model: Callable[..., Any], reach: Reach, trace: Trace) -> Traced:
    """Leaves the model as it was. Raises Unfusable with the reason if there is no program."""
    effects = Effects()
    tracer = _Tracer(trace, reach, effects)
    # torch.export records an autocast block even if it is empty, and then cannot load it.
    no_autocast = (
        torch.autocast(trace.device.type, enabled=False) if trace.autocast else nullcontext()
    )
    try:
        with torch.enable_grad(), no_autocast, effects, tracer:
            output = model(*trace.inputs)
    except Exception as error:
        raise Unfusable(tracer.failure or f"it needs real tensors ({error})") from None
    finally:
        effects.undo()
        drawn, changed = reach.snapshot.rewind_generators(), reach.restore()
    if tracer.failure or drawn:
        raise Unfusable(tracer.failure or "it is random")
    if changed:
        raise Unfusable(f"calling it changes {', '.join(sorted(changed))}")
    program, parameters = trace.builder.finish(_output_cells(tracer.blanks.replace(output), trace))
    if len(program) > MAX_STEPS:
        raise Unfusable(f"it has {len(program)} steps, and the kernels take {MAX_STEPS}")
    return Traced(program, trace.tape.replay(trace.contexts + parameters), trace)
