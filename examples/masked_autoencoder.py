"""Masks a masked autoencoder's tokens with batchops and with the usual rand, argsort and gather.

The encoder sees a random quarter of each image's tokens. The decoder needs them back in their
places, with a learned token in each gap.
"""

import argparse
import functools
import timeit
from collections.abc import Callable

import torch
from torch import Tensor

import batchops

Tensors = tuple[Tensor, ...]


def mask_by_batchops(tokens: Tensor, keep: int) -> Tensors:
    batch, length, _ = tokens.shape
    ids_keep, ids_restore = batchops.randperm_batched(
        batch, length, k=keep, return_inverse=True, device=tokens.device
    )
    visible = batchops.apply_permutation(tokens, ids_keep, 1)
    return visible, ids_restore >= keep, ids_restore, ids_keep


def by_batchops(tokens: Tensor, mask_token: Tensor, keep: int) -> Tensors:
    """The decoder's input, the mask and ids_restore. An encoder would run after the masking."""
    visible, hidden, ids_restore, ids_keep = mask_by_batchops(tokens, keep)
    restored = batchops.apply_permutation(visible, ids_keep, 1, inverse=True, n=tokens.shape[1])
    return restored.addcmul_(hidden[..., None].to(tokens.dtype), mask_token), hidden, ids_restore


def gather(tokens: Tensor, ids: Tensor) -> Tensor:
    return tokens.gather(1, ids[..., None].expand(-1, -1, tokens.shape[2]))


def mask_by_torch(tokens: Tensor, keep: int, noise: Tensor | None = None) -> Tensors:
    if noise is None:
        noise = torch.rand(tokens.shape[:2], device=tokens.device)
    ids_shuffle = noise.argsort(1)
    ids_restore = ids_shuffle.argsort(1)
    hidden = torch.ones_like(noise, dtype=torch.bool)
    hidden[:, :keep] = False
    return gather(tokens, ids_shuffle[:, :keep]), hidden.gather(1, ids_restore), ids_restore


def by_torch(tokens: Tensor, mask_token: Tensor, keep: int, noise: Tensor | None = None) -> Tensors:
    visible, hidden, ids_restore = mask_by_torch(tokens, keep, noise)
    gaps = mask_token.expand(len(tokens), tokens.shape[1] - keep, -1)
    return gather(torch.cat([visible, gaps], 1), ids_restore), hidden, ids_restore


def milliseconds(call: Callable[[], object]) -> float:
    return 1e3 * min(timeit.repeat(call, number=1, repeat=20))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--length", type=int, default=196, help="tokens in an image")
    parser.add_argument("--width", type=int, default=512, help="features in a token")
    batch, length, width = vars(parser.parse_args()).values()
    if min(batch, width) < 1 or length < 4:
        parser.error("--batch and --width must be positive, and --length 4 or more")

    torch.manual_seed(0)
    tokens = torch.randn(batch, length, width, requires_grad=True)
    mask_token = torch.randn(width, requires_grad=True)
    upstream, keep = torch.randn_like(tokens), length // 4

    def with_gradients(way: Callable[..., Tensors], *noise: Tensor) -> Tensors:
        results = way(tokens, mask_token, keep, *noise)
        return *results, *torch.autograd.grad(results[0], (tokens, mask_token), upstream)

    # Given our ids_restore as its noise, the stock code sorts its way to the same permutations.
    ours = with_gradients(by_batchops)
    stock = with_gradients(by_torch, ours[2].float())
    torch.testing.assert_close(ours[:-1], stock[:-1], rtol=0, atol=0)
    torch.testing.assert_close(ours[-1], stock[-1], rtol=1e-4, atol=1e-3)  # summed in another order
    print("The results and the tokens' gradient agree exactly, and the mask token's to rounding.")

    print(f"{f'{batch} x {length} x {width}':<32}{'torch':>9}{'batchops':>12}")
    stages = {
        "mask": (lambda way: way(tokens, keep), mask_by_torch, mask_by_batchops),
        "mask, restore and backward": (with_gradients, by_torch, by_batchops),
    }
    for stage, (run, *ways) in stages.items():
        slow, fast = (milliseconds(functools.partial(run, way)) for way in ways)
        print(f"{stage:<32}{slow:>6.2f} ms{fast:>9.2f} ms{slow / fast:>7.1f}x")


if __name__ == "__main__":
    main()
