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

Masking = tuple[Tensor, Tensor, Tensor]  # the visible tokens, which are hidden, and ids_restore


def mask_by_batchops(tokens: Tensor, keep: int) -> Masking:
    batch, length, _ = tokens.shape
    ids_keep, ids_restore = batchops.randperm_batched(
        batch, length, k=keep, return_inverse=True, device=tokens.device
    )
    return batchops.apply_permutation(tokens, ids_keep, 1), ids_restore >= keep, ids_restore


def mask_by_torch(tokens: Tensor, keep: int, noise: Tensor | None = None) -> Masking:
    if noise is None:
        noise = torch.rand(tokens.shape[:2], device=tokens.device)
    ids_shuffle = noise.argsort(1)
    ids_restore = ids_shuffle.argsort(1)
    hidden = torch.ones_like(noise, dtype=torch.bool)
    hidden[:, :keep] = False
    return gather(tokens, ids_shuffle[:, :keep]), hidden.gather(1, ids_restore), ids_restore


def gather(tokens: Tensor, ids: Tensor) -> Tensor:
    return tokens.gather(1, ids[..., None].expand(-1, -1, tokens.shape[2]))


def pad(visible: Tensor, mask_token: Tensor, length: int) -> Tensor:
    batch, keep, _ = visible.shape
    return torch.cat([visible, mask_token.expand(batch, length - keep, -1)], 1)


def by_batchops(tokens: Tensor, mask_token: Tensor, keep: int) -> Masking:
    """The decoder's input in place of the visible tokens. An encoder would run between the two."""
    visible, hidden, ids_restore = mask_by_batchops(tokens, keep)
    padded = pad(visible, mask_token, tokens.shape[1])
    return batchops.apply_permutation(padded, ids_restore, 1), hidden, ids_restore


def by_torch(tokens: Tensor, mask_token: Tensor, keep: int, noise: Tensor | None = None) -> Masking:
    visible, hidden, ids_restore = mask_by_torch(tokens, keep, noise)
    padded = pad(visible, mask_token, tokens.shape[1])
    return gather(padded, ids_restore), hidden, ids_restore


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

    def with_gradients(way: Callable[..., Masking], *noise: Tensor) -> tuple[Tensor, ...]:
        results = way(tokens, mask_token, keep, *noise)
        return *results, *torch.autograd.grad(results[0], (tokens, mask_token), upstream)

    # Given our ids_restore as its noise, the stock code sorts its way to the same permutations.
    ours = with_gradients(by_batchops)
    torch.testing.assert_close(ours, with_gradients(by_torch, ours[2].float()), rtol=0, atol=0)
    print("The decoder's input, the mask, ids_restore and both gradients agree exactly.")

    print(f"{f'{batch} x {length} x {width}':<32}{'torch':>9}{'batchops':>12}")
    stages = {
        "mask": (lambda way: way(tokens, keep), mask_by_torch, mask_by_batchops),
        "mask, restore and backward": (with_gradients, by_torch, by_batchops),
    }
    for stage, (run, *ways) in stages.items():
        stock, fast = (milliseconds(functools.partial(run, way)) for way in ways)
        print(f"{stage:<32}{stock:>6.2f} ms{fast:>9.2f} ms{stock / fast:>7.1f}x")


if __name__ == "__main__":
    main()
