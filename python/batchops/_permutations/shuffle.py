"""Random permutations of a tensor's entries, drawn and applied in one pass."""

from typing import Literal, TypeVar

import torch
from torch import Tensor

from batchops._arguments import Ints, TensorLike, as_int, as_tensor, as_writable_tensor
from batchops._permutations import gradients, in_place
from batchops._permutations.dims import read_dims
from batchops._random import draw_key, require_seed_to_undo

Written = TypeVar("Written", bound=TensorLike)


def shuffle(
    x: TensorLike,
    dim: Ints,
    *,
    per: Ints | Literal["all"] = (),
    k: int | None = None,
    inverse: bool = False,
    generator: torch.Generator | None = None,
    seed: int | None = None,
) -> Tensor:
    """A new tensor with the entries of `x` along `dim` in random order.

    Args:
        x: The tensor to read. The result is differentiable in it.
        dim: One dim, or several taken as one in row-major order.
        per: The dims whose every index gets its own permutation, or "all" for all but `dim`.
            Other dims move together.
        k: Keep only the first `k` entries. Several dims then become one.
        inverse: Undo the shuffle that the same `seed` or `generator` makes. It needs one of them.
        generator: Where to draw the seed from. By default, torch's global generator.
        seed: A 64-bit integer to use in place of a generator.
    """
    x = as_tensor(x, "x")
    dims, pers = read_dims(x, dim, per)
    k = None if k is None else as_int(k, "k")
    require_seed_to_undo(inverse, generator, seed)
    key = draw_key(generator, seed, x.device)
    return gradients.shuffle(x, key, dims, pers, k, inverse)


def shuffle_(
    x: Written,
    dim: Ints,
    *,
    per: Ints | Literal["all"] = (),
    inverse: bool = False,
    generator: torch.Generator | None = None,
    seed: int | None = None,
) -> Written:
    """`shuffle` in place; returns `x`. A parameter needs no `torch.no_grad()`."""
    tensor = as_writable_tensor(x, "x")
    dims, pers = read_dims(tensor, dim, per)
    require_seed_to_undo(inverse, generator, seed)
    key = draw_key(generator, seed, tensor.device)
    in_place.shuffle_(tensor, key, dims, pers, inverse)
    return x
