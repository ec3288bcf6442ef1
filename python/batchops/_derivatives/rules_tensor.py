"""Rules for ops that copy, convert or describe a tensor, or make a constant one like it."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from batchops._derivatives.rules import RULES, rule
from batchops._derivatives.symbols import Symbol, Unfusable


@rule("clone")
def clone(input: Symbol) -> Symbol:
    copy = input.holding(input.cells.copy())
    copy.detached = input.detached
    return copy


@rule("detach")
def detach(input: Symbol) -> Symbol:
    """For `x.clone().detach().requires_grad_()`, by which models ready an input for autograd."""
    if not input.origin.builder.reads_inputs(input.cells):
        raise Unfusable("it stops gradients")
    alias = contiguous(input)
    alias.detached = True
    return alias


@rule("contiguous")
def contiguous(input: Symbol) -> Symbol:
    return input.origin.maybe_view(input, input.batch, input.cells)


@rule("requires_grad_")
def requires_grad_(input: Symbol, requires_grad: bool = True) -> Symbol:
    if not requires_grad:
        raise Unfusable("it stops gradients")
    input.detached = False
    return input


RULES[Tensor.requires_grad.__set__] = requires_grad_  # type: ignore[attr-defined]


def _names_of(device: torch.device) -> list[Any]:
    """The ways to name a device. A bare "cuda" means the current card."""
    names = [device, str(device)]
    if device.type != "cuda" or device.index == torch.cuda.current_device():
        names += [device.type, torch.device(device.type)]
    return names


def _require_no_conversion(x: Symbol, options: Sequence[Any]) -> None:
    for option in options:
        if isinstance(option, Tensor):
            if not isinstance(option, Symbol):
                x.origin.described.append(option)
            _require_no_conversion(x, [option.dtype, option.device])
        elif option not in (None, False, x.dtype, *_names_of(x.device)):
            raise Unfusable("it changes the dtype or the device")


@rule("to", "type_as")
def to(input: Tensor, *args: Any, **kwargs: Any) -> Any:
    if isinstance(input, Symbol):
        _require_no_conversion(input, [*args, *kwargs.values()])
        return input
    (like,) = args
    like.origin.described.append(input)
    return like.origin.tape.run(Tensor.to, input, like.device, like.dtype)


@rule("type")
def type_(input: Symbol, dtype: Any) -> Any:
    legacy: dict[Any, torch.dtype] = {
        torch.FloatTensor: torch.float32,
        torch.DoubleTensor: torch.float64,
    }
    return to(input, "cpu", legacy[dtype]) if dtype in legacy else to(input, dtype)


@rule("as_tensor")
def as_tensor(data: Symbol, dtype: Any = None, device: Any = None) -> Symbol:
    _require_no_conversion(data, [dtype, device])
    return data.origin.maybe_view(data, data.batch, data.cells)


@rule("atleast_2d")
def atleast_2d(input: Symbol) -> Symbol:
    if input.ndim < 2:
        raise Unfusable("it adds a batch dim")
    return input


rule("cpu")(lambda input: to(input, "cpu"))
rule("cuda")(lambda input: to(input, "cuda"))
rule("float")(lambda input: to(input, torch.float32))
rule("double")(lambda input: to(input, torch.float64))


@rule("full_like")
def full_like(input: Symbol, fill_value: float, *, dtype: Any = None, device: Any = None) -> Symbol:
    _require_no_conversion(input, [dtype, device])
    return input.origin.filled(input, fill_value)


rule("ones_like")(lambda input, **options: full_like(input, 1, **options))
rule("zeros_like", "empty_like")(lambda input, **options: full_like(input, 0, **options))


@rule("expand_as")
def expand_as(input: Tensor, other: Symbol) -> Symbol:
    return other.holding(np.broadcast_to(other.origin.lift(input, other).cells, other.cells.shape))


def _factory(name: str) -> Callable[..., Any]:
    def create(like: Symbol, *args: Any, **kwargs: Any) -> Any:
        empty = like.origin.tape.run(torch.empty, 0, dtype=like.dtype, device=like.device)
        return like.origin.tape.run(getattr(Tensor, name), empty, *args, **kwargs)

    return create


for _name in ("new_zeros", "new_empty", "new_ones", "new_full", "new_tensor"):
    rule(_name)(_factory(_name))


@rule("size", "shape")
def size(input: Symbol, dim: int | None = None) -> Any:
    input.origin.depends_on_batch |= dim is None or dim % input.ndim < len(input.batch)
    return input.shape if dim is None else input.shape[dim]


rule("__len__")(lambda input: size(input, 0))
rule("numel")(lambda input: size(input).numel())
rule("dim", "ndim")(lambda input: input.ndim)
rule("dtype")(lambda input: input.dtype)
rule("device")(lambda input: input.device)
rule("is_cpu")(lambda input: input.is_cpu)
rule("is_cuda")(lambda input: input.is_cuda)
rule("is_mps")(lambda input: input.is_mps)
rule("is_complex", "is_sparse", "is_nested")(lambda input: False)
rule("is_floating_point", "requires_grad")(lambda input: True)
