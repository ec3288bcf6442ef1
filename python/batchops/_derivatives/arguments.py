"""Checks the arguments of the public functions."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from batchops._derivatives.program import RANKS, Request

QUANTITIES = tuple(RANKS)
Selection = int | slice | Sequence[int] | Tensor | None


def check_call(model: object, inputs: Sequence[Any]) -> None:
    if not callable(model):
        raise TypeError(f"model must be an nn.Module or a callable, got {type(model).__name__}")
    if not inputs:
        raise TypeError("inputs: pass at least one tensor of shape [*batch, features]")
    for index, x in enumerate(inputs):
        name = f"inputs[{index}]"
        if not isinstance(x, Tensor):
            raise TypeError(
                f"{name} must be a tensor, got {type(x).__name__}; convert it with torch.as_tensor,"
                " or bind other arguments in a lambda"
            )
        if not x.is_floating_point() or x.layout != torch.strided or x.is_nested:
            raise TypeError(f"{name} must be dense and floating-point, got {x.dtype}, {x.layout}")
        if x.ndim == 0 or x.shape[-1] == 0:
            raise ValueError(f"{name} must have shape [*batch, features], got {list(x.shape)}")
        if x.shape[:-1] != inputs[0].shape[:-1]:
            raise ValueError(
                f"{name} has shape {list(x.shape)} and inputs[0] has {list(inputs[0].shape)}, but"
                " each input must be [*batch, features] with the same batch shape"
            )
        if x.device != inputs[0].device:
            raise ValueError(f"{name} is on {x.device}, but inputs[0] is on {inputs[0].device}")


def _columns(name: str, selection: Any, count: int) -> tuple[int, ...]:
    if hasattr(selection, "tolist"):
        selection = selection.tolist()
    if selection is None or isinstance(selection, slice):
        columns = tuple(range(count)[selection or slice(None)])
    else:
        listed = selection if isinstance(selection, Sequence) else [selection]
        if any(isinstance(c, bool) or not hasattr(c, "__index__") for c in listed):
            raise TypeError(f"{name} must be an int, a slice or a list of ints, got {selection!r}")
        if any(not -count <= column < count for column in listed):
            raise IndexError(f"{name}={selection!r} is out of range for {count} columns")
        columns = tuple(operator.index(column) % count for column in listed)
    if not columns or len(set(columns)) < len(columns):
        raise ValueError(f"{name}={selection!r} must choose some of {count} columns, each once")
    return columns


def make_request(
    want: tuple[str, ...], wrt: Selection, outputs: Selection, inputs: Sequence[Tensor], width: int
) -> Request:
    """`width` is the number of columns that the model returns."""
    if not want or any(name not in QUANTITIES for name in want) or len(set(want)) < len(want):
        raise ValueError(f"want must name one or more of {QUANTITIES}, each once; got {want!r}")
    features = sum(x.shape[-1] for x in inputs)
    request = Request(want, _columns("wrt", wrt, features), _columns("outputs", outputs, width))
    if "divergence" in want and len(request.wrt) != len(request.outputs):
        raise ValueError(
            f"divergence needs as many outputs as inputs, got {len(request.outputs)} and"
            f" {len(request.wrt)}; choose them with outputs= and wrt="
        )
    return request
