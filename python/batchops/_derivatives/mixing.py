"""Tests whether one sample's output depends on another's input, and finds the op to blame."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

_FEW_SAMPLES = 32


@dataclass
class Result:
    """A tensor that the model computed."""

    tensor: Tensor
    op: str
    reduces_batch: bool


def _halves(batch: Sequence[int], device: torch.device) -> Iterator[Tensor]:
    """Ways to split the samples, each followed by its complement."""
    numbers = np.arange(math.prod(batch), dtype=np.uint64)
    if len(numbers) <= _FEW_SAMPLES:  # one split could miss by chance; these part every pair
        bits = range((len(numbers) - 1).bit_length())
        splits = [numbers & np.uint64(1 << bit) == 0 for bit in bits]
    else:
        mixed = (numbers + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
        splits = [(mixed ^ (mixed >> np.uint64(29))) * np.uint64(0xBF58476D1CE4E5B9) < 1 << 63]
        splits[0][[0, 1, -1]] = True, False, False
    for split in splits:
        half = torch.tensor(split, device=device).reshape(*batch, 1)
        yield half
        yield ~half


def _any(mask: Tensor) -> bool:
    return not mask.is_meta and bool(torch.func.debug_unwrap(mask).any())


def gradients_mix(y: Tensor, pull: Callable[[Tensor], Tensor]) -> bool:
    zeros = torch.zeros_like(y)
    usable = ~pull(zeros).isnan()
    # NaN is sent back instead of a number because it also passes through weights that are zero now.
    return math.prod(y.shape[:-1]) > 1 and any(
        _any(pull(zeros.masked_fill(half, math.nan)).isnan() & ~half & usable)
        for half in _halves(y.shape[:-1], y.device)
    )


def gradients_tell(y: Tensor, pull: Callable[[Tensor], Tensor]) -> bool:
    """Whether `gradients_mix` could have seen anything: NaN or dead units leave it blind."""
    return (
        y.is_meta
        or y.numel() == 0
        or (
            not _any(pull(torch.zeros_like(y)).isnan())
            and _any(pull(torch.full_like(y, math.nan)).isnan())
        )
    )


def differ(y: Tensor, other: Tensor, where: Tensor | bool = True) -> bool:
    """Whether two outputs are further apart than rounding could make them."""
    y, other = y.detach(), other.detach()
    if y.shape != other.shape or y.numel() == 0:
        return y.shape != other.shape
    rounding = torch.finfo(y.dtype).eps ** 0.5 * y.abs().nan_to_num(0, 0).max()
    return _any(((y - other).abs() > rounding) & where)


def values_mix(function: Callable[[Tensor], Tensor], x: Tensor, y: Tensor) -> bool:
    """Sees the mixing that has no gradient, by moving half of the samples to an extreme."""
    if math.prod(x.shape[:-1]) < 2:
        return False
    halves = itertools.islice(_halves(x.shape[:-1], x.device), 2)
    for kept, extreme in itertools.product(halves, x.detach().flatten(0, -2).aminmax(dim=0)):
        with contextlib.suppress(RuntimeError):  # the extreme may be outside the model's domain
            if differ(y, function(torch.where(kept, x, extreme)), kept):
                return True
    return False


def _pull(result: Tensor, x: Tensor, cotangent: Tensor) -> Tensor:
    seed = cotangent.reshape(result.shape)
    return torch.autograd.grad(result, x, seed, retain_graph=True, materialize_grads=True)[0]


def _mixes(result: Tensor, x: Tensor) -> bool:
    pull, batch = functools.partial(_pull, result, x), x.shape[:-1]
    seed = result.new_zeros(result.numel())
    seed[-1] = math.nan
    if (pull(seed).isnan() & ~pull(torch.zeros_like(seed)).isnan()).any(-1).sum() > 1:
        return True
    return result.shape[: len(batch)] == batch and gradients_mix(result.reshape(*batch, -1), pull)


def comes_from(result: Tensor, source: Tensor) -> bool:
    if not result.requires_grad:
        return False
    seed = torch.zeros_like(result)
    gradients = torch.autograd.grad(result, source, seed, retain_graph=True, allow_unused=True)
    return gradients[0] is not None


def first_mixer(results: Sequence[Result], x: Tensor) -> str:
    """The first op whose result mixes the samples of `x`, or the reduction that fed it."""
    results = [found for found in results if found.tensor.is_floating_point()]
    for count, found in enumerate(results, 1):
        if found.tensor.numel() and _mixes(found.tensor, x):
            reductions = (earlier for earlier in results[:count][::-1] if earlier.reduces_batch)
            return next((r for r in reductions if comes_from(found.tensor, r.tensor)), found).op
    return "it"
