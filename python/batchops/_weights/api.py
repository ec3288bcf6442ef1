"""The public function."""

from typing import Literal

import torch
from torch.compiler import is_dynamo_compiling

from batchops._arguments import as_int
from batchops._random import require_seed_to_undo
from batchops._weights.jobs import Job, Options
from batchops._weights.layers import require_stored_as_used
from batchops._weights.record import WeightShuffle
from batchops._weights.record_format import Shuffle
from batchops._weights.run import shuffle_tensors_
from batchops._weights.selection import LinearMode, Select, choose, require_mode
from batchops._weights.state import (
    Model,
    left_alone,
    read_state,
    readable_tensors,
    writable_tensors,
)
from batchops._weights.ties import describe_weights, find_overlaps


def shuffle_weights_(
    model_or_state_dict: Model,
    *,
    conv: Literal["kernel"] | LinearMode = "kernel",
    linear: LinearMode = "tensor",
    select: Select = None,
    inverse: bool = False,
    generator: torch.Generator | None = None,
    seed: int | None = None,
) -> WeightShuffle:
    """Shuffle a model's weights in place, and return a record whose `restore` undoes it.

    The record is also the list of the names shuffled. A call that fails writes nothing.

    Args:
        model_or_state_dict: Either gives the same result, since each tensor's permutation
            depends on the seed and its name. For a sharded model, every rank makes the call.
        conv: What to permute in a convolution: the entries of each "kernel", of each "unit"
            (index of dim 0), of each "transposed_unit" (index of dim 1) or of the whole "tensor",
            or its "rows" or "columns" (dim 0 or 1).
        linear: The same for every other tensor, 1x1 convolutions included.
        select: Which tensors to take: a glob, a list of globs, a dict from glob to mode, or a
            function of a name and a tensor. By default, those of two or more dims with "weight"
            in their name.
        inverse: Undo the shuffle that the same `seed` or `generator` makes. It needs one of them.
        generator: Where to draw the seed from. By default, torch's global generator.
        seed: A 64-bit integer to use in place of a generator.
    """
    require_mode(conv, "conv")
    require_mode(linear, "linear")
    require_seed_to_undo(inverse, generator, seed)
    seed = None if seed is None else as_int(seed, "seed", limit=2**64)
    model, state = model_or_state_dict, read_state(model_or_state_dict)
    chosen = choose(state, select, inverse)
    if select is None and not inverse:
        require_stored_as_used(model, state, chosen)
    tensors = readable_tensors(state) | writable_tensors(model, state, chosen)
    weights = describe_weights(tensors, chosen)
    skipped = left_alone(model, state, {name for weight in weights for name in weight.layouts})
    overlaps = find_overlaps(tensors, weights)
    jobs = [Job(weight.name, weight.mode, tensors[weight.name]) for weight in weights]
    options = Options(conv, linear, bool(inverse))
    key = shuffle_tensors_(jobs, options, generator, seed)
    # The op finds ties that Dynamo cannot see, so the record looks for them again when it is used.
    traced = (tensors, chosen) if is_dynamo_compiling() else None
    shuffle = Shuffle(weights, skipped, overlaps, key if seed is None else seed, options, traced)
    return WeightShuffle([weight.name for weight in weights], shuffle)
