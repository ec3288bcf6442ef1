"""Gathers the names of each weight, and how each of them sees its memory."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from batchops._permutations.memory import (
    first_of_each_tie,
    have_distinct_addresses,
    overlapping_pairs,
)
from batchops._weights.selection import Choice

Layout = tuple[tuple[int, ...], tuple[int, ...]]  # a shape and its strides


class Weight(NamedTuple):
    name: str  # the one that seeds it
    mode: str | None  # None leaves it to `conv` and `linear`
    layouts: dict[str, Layout]  # under that name and each tied one, chosen or not


def describe_weights(tensors: dict[str, Tensor], chosen: dict[str, Choice]) -> list[Weight]:
    if have_distinct_addresses(list(tensors.values())):
        return [
            Weight(name, choice.mode, {name: _layout_of(tensors[name])})
            for name, choice in chosen.items()
        ]
    ties: dict[int, list[str]] = {}
    for name, first in zip(tensors, first_of_each_tie(list(tensors.values())), strict=True):
        ties.setdefault(first, []).append(name)
    weights = []
    for names in ties.values():
        if taken := [name for name in names if name in chosen]:
            layouts = {name: _layout_of(tensors[name]) for name in names}
            mode = _first_mode(taken, chosen)
            # The least name makes the result independent of the order of a saved state dict.
            weights.append(Weight(min(taken), mode, layouts))
    return weights


def find_overlaps(tensors: dict[str, Tensor], weights: list[Weight]) -> list[tuple[str, str]]:
    """The names of each two tensors that share part of their memory, if either is shuffled."""
    if is_compiling():
        return []
    names, pairs = list(tensors), overlapping_pairs(list(tensors.values()))
    owners = {name: weight.name for weight in weights for name in weight.layouts} if pairs else {}
    return [(names[i], names[j]) for i, j in pairs if owners.get(names[i]) != owners.get(names[j])]


def view_as_seeded(tensor: Tensor, name: str, weight: Weight) -> Tensor:
    """The tensor of a tied name, transposed or reshaped as the name that seeded it was."""
    own, seeded = weight.layouts[name], weight.layouts[weight.name]
    if own == seeded:
        return tensor
    order = _memory_order(seeded)
    try:
        view = tensor.permute(_memory_order(own)).view([seeded[0][dim] for dim in order])
    except RuntimeError:
        raise ValueError(
            f"{name} was a reshaped view of {weight.name}, and its strides no longer allow that; "
            "make it contiguous"
        ) from None
    return view.movedim(list(range(len(order))), order)


def _layout_of(tensor: Tensor) -> Layout:
    # The op refuses a sparse tensor, by name.
    return tensor.shape, tensor.stride() if tensor.layout is torch.strided else ()


def _memory_order(layout: Layout) -> list[int]:
    shape, strides = layout
    return sorted(range(len(shape)), key=lambda dim: -strides[dim])


def _first_mode(names: list[str], chosen: dict[str, Choice]) -> str | None:
    precedences = [chosen[name].precedence for name in names]
    return chosen[names[precedences.index(min(precedences))]].mode
