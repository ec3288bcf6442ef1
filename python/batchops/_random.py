"""Turns `generator=` or `seed=` into the key tensor that the native ops are pure functions of."""

import torch
from torch import Tensor
from torch.types import Device

from batchops._arguments import as_int, moved_to

_HIGHEST = 2**63 - 1
_MAY_HAVE_MPS = torch.backends.mps.is_built()


def draw_key(generator: torch.Generator | None, seed: int | None, device: Device) -> Tensor:
    if _MAY_HAVE_MPS and (place := torch.empty(0, device=device).device).type == "mps":
        # MPS cannot be trusted to draw or fill in 64 bits.
        return draw_key(generator, seed, "cpu").to(place)
    # Drawing with torch.randint is what lets compile, vmap, checkpointing and CUDA graphs see the
    # randomness.
    if seed is None:
        if generator is None:
            return torch.randint(_HIGHEST, (), device=device)
        return moved_to(_draw_from(generator), torch.empty(0, device=device).device)
    if generator is not None:
        raise ValueError("pass seed or generator, not both")
    seed = as_int(seed, "seed", limit=2**64)
    signed = seed - 2**64 if seed > _HIGHEST else seed
    return torch.full((), signed, dtype=torch.int64, device=device)


def require_seed_to_undo(
    inverse: bool, generator: torch.Generator | None, seed: int | None
) -> None:
    """The inverse of a fresh draw is one more shuffle, and its seed would be lost."""
    if inverse and seed is None and generator is None:
        raise ValueError(
            "inverse=True needs the seed or the generator of the shuffle to undo; "
            "for the global generator, pass the device's own, such as torch.default_generator"
        )


def _draw_from(generator: torch.Generator) -> Tensor:
    if not isinstance(generator, torch.Generator):
        raise TypeError(f"generator must be a torch.Generator, not {type(generator)}")
    if generator.device.type != "mps":
        return torch.randint(_HIGHEST, (), generator=generator, device=generator.device)
    parts = torch.randint(2**21, (3,), generator=generator, device="mps").cpu()
    return parts[0] | parts[1] << 21 | parts[2] << 42
