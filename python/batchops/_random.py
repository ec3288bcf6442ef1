"""Turns `generator=` or `seed=` into the key tensor that the native ops are pure functions of."""

import torch
from torch import Tensor
from torch.types import Device

from batchops._arguments import as_int

_HIGHEST = 2**63 - 1


def draw_key(generator: torch.Generator | None, seed: int | None, device: Device) -> Tensor:
    # Drawing with torch.randint is what lets compile, vmap, checkpointing and CUDA graphs see the
    # randomness. MPS cannot be trusted to draw or fill in 64 bits, so its keys come from the CPU.
    if seed is None:
        if generator is None:
            key = torch.randint(_HIGHEST, (), device=device)
            return torch.randint(_HIGHEST, (), device="cpu").to(key.device) if key.is_mps else key
        return _draw_from(generator).to(torch.empty(0, device=device).device)
    if generator is not None:
        raise ValueError("pass seed or generator, not both")
    seed = as_int(seed, "seed", limit=2**64)
    signed = seed - 2**64 if seed > _HIGHEST else seed
    key = torch.full((), signed, dtype=torch.int64, device=device)
    return torch.tensor(signed, device="cpu").to(key.device) if key.is_mps else key


def _draw_from(generator: torch.Generator) -> Tensor:
    if not isinstance(generator, torch.Generator):
        raise TypeError(f"generator must be a torch.Generator, not {type(generator)}")
    if generator.device.type != "mps":
        return torch.randint(_HIGHEST, (), generator=generator, device=generator.device)
    parts = torch.randint(2**21, (3,), generator=generator, device="mps").cpu()
    return parts[0] | parts[1] << 21 | parts[2] << 42
