"""Watches a model run for randomness, writes to its own tensors, and reads of tensor values."""

import sys
from collections.abc import Mapping
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode

from batchops._derivatives.nested import collect

_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_SWITCHES = ("train", "training", "dropout_p", "dropout")  # arguments that turn randomness off


def name_of(function: Any) -> str:
    owner = function.__self__ if getattr(function, "__name__", "") == "__get__" else function
    return str(getattr(owner, "__name__", "a property")).strip("_")


def locate(function: Any, modules: Mapping[int, tuple[nn.Module, str]]) -> str:
    """Names a torch function that is being called, and the module that calls it."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code.co_name == "forward" and id(frame.f_locals.get("self")) in modules:
            module, name = modules[id(frame.f_locals["self"])]
            where = f"{type(module).__name__} {name!r}" if name else type(module).__name__
            return f"{name_of(function)} in {where}"
        frame = frame.f_back
    return name_of(function)


class DrawsRandomNumbers(Exception):
    pass


def is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter, FakeTensor) and tensor.layout == torch.strided


def _storage(tensor: Tensor) -> int:
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage()._cdata if is_plain(tensor) else 0


class Effects(TorchDispatchMode):
    """Stops a random op before it draws, and undoes writes to tensors that were there before."""

    def __init__(self) -> None:
        super().__init__()
        self.reads_values = False
        self.count = 0
        self.writes = False
        self.overwritten: list[tuple[Tensor, Tensor]] = []
        self.literals: list[Tensor] = []  # made from Python numbers or NumPy arrays
        self._made: set[int] = set()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first op would import torch._dynamo, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += 1
        schema, kwargs = func._schema, kwargs or {}
        given = {argument.name: argument.default_value for argument in schema.arguments}
        given.update(zip(list(given), args, strict=False), **kwargs)
        if torch.Tag.nondeterministic_seeded in func.tags:
            switches = (*_SWITCHES, "p") if "dropout" in schema.name else _SWITCHES
            if all(given.get(switch) != 0 for switch in switches):
                raise DrawsRandomNumbers
        self.reads_values |= not _READS_VALUES.isdisjoint(func.tags)
        written = [a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write]
        if given.get("training") or given.get("use_input_stats"):  # their schemas do not say so
            written += ["running_mean", "running_var"]
        for tensor in collect([given.get(name) for name in written]):
            self.writes = True
            if _storage(tensor) not in self._made:
                self.overwritten.append((tensor, tensor.detach().clone()))
        literal = func is torch.ops.aten.lift_fresh.default
        if literal:
            self.literals.append(args[0])
        result = func(*args, **kwargs)
        if literal or not any(part.alias_info for part in schema.returns):
            self._made.update(map(_storage, collect(result)))
        return result

    def undo(self) -> None:
        for tensor, before in reversed(self.overwritten):
            with torch.inference_mode(tensor.is_inference()):
                tensor.data.copy_(before)
