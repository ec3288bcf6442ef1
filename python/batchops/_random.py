"""Turns `generator=` or `seed=` into the key tensor that the native ops are pure functions of."""

import torch
from torch import Tensor
from torch.types import Device

from batchops._arguments import as_int

_HIGHEST = 2**63 - 1


def draw_key(generator: torch.Generator | None, seed: int | None, device: Device) -> Tensor:
    # Drawing with torch.randint is what lets compile, vmap and checkpointing see the randomness.
    if seed is None:
        if generator is None:
            return torch.randint(_HIGHEST, (), device=device)
        if not isinstance(generator, torch.Generator):
            raise TypeError(f"generator must be a torch.Generator, not {type(generator).__name__}")
        key = torch.randint(_HIGHEST, (), generator=generator, device=generator.device)
        return key.to(torch.empty(0).device if device is None else device)
    if generator is not None:
        raise ValueError("pass seed or generator, not both")
    seed = as_int(seed, "seed", limit=2**64)
    signed = seed - 2**64 if seed > _HIGHEST else seed
    return torch.full((), signed, dtype=torch.int64, device=device)
