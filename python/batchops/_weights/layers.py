"""Recognises layers whose stored tensors are not the weights that they compute with.

Shuffling each of those tensors by itself would change the weight's values, not permute them.
"""

import re
from collections.abc import Collection

import torch
from torch import Tensor, nn

from batchops._weights.state import Model, State

# How a tensor's last name ends, the ending of a partner beside it, and how to get one weight back.
_COMPUTED = [
    ("_orig", "_mask", "pruned", "torch.nn.utils.prune.remove"),
    ("_orig", "_u", "under spectral norm", "torch.nn.utils.remove_spectral_norm"),
    ("_v", "_g", "under weight norm", "torch.nn.utils.remove_weight_norm"),
]
# What bitsandbytes, GPTQ, AWQ, quanto and float8 checkpoints keep beside packed or scaled weights.
_PACKING = re.compile(
    r"(?:(.*)\.)?(?:weight\.(?:absmax|quant_map|_scale)|weight_(?:packed|scale|scale_inv)|SCB|qweight)"
)
_PACKING_ENDINGS = ("absmax", "quant_map", "_scale", "_packed", "_scale_inv", "SCB", "qweight")
_OVERRIDE = "To shuffle the stored tensors as they are, name them with select="


def require_stored_as_used(model: Model, state: State, chosen: Collection[str]) -> None:
    for name, value in state.items():
        if _is_quantized_by_torch(value):
            raise ValueError(
                f"{name} holds quantized weights, which cannot be shuffled; "
                "shuffle the model before it is quantized"
            )
        if name.endswith(_PACKING_ENDINGS):
            _require_unpacked(name, state, chosen)
    # Nearly every tensor is called just "weight", and is then the weight itself.
    others = [name for name in chosen if name.rpartition(".")[2] != "weight"]
    for name in others:
        _require_no_hook_of_torch(state, name)
    for name in others if isinstance(model, nn.Module) else ():
        layer, _, last = name.rpartition(".")
        if _computes(model, layer, last.rpartition("_")[0]):  # type: ignore[arg-type]
            raise _computed(
                layer, f"made from {last} and others", "store it as one parameter first"
            )


def _is_quantized_by_torch(value: object) -> bool:
    if isinstance(value, tuple):
        return any(getattr(each, "is_quantized", False) for each in value)
    return isinstance(value, torch.ScriptObject)


def _require_unpacked(name: str, state: State, chosen: Collection[str]) -> None:
    if not (match := _PACKING.fullmatch(name)):
        return
    layer = match[1] or ""
    weight = f"{layer}.weight" if layer else "weight"
    # A float weight beside a scale of its own is the weight itself, as in some normalised layers.
    is_narrow = weight in chosen and state[weight].dtype.itemsize == 1
    if is_narrow or (weight not in state and name in chosen) or ".weight." in f".{name}":
        raise ValueError(
            f"the weight of {_describe(layer)} is packed or quantized ({name} belongs to it); "
            f"shuffle the model before it is quantized, or dequantize it. {_OVERRIDE}"
        )


def _require_no_hook_of_torch(state: State, name: str) -> None:
    if ".parametrizations." in f".{name}":
        layer = f".{name}".partition(".parametrizations.")[0][1:]
        remedy = "torch.nn.utils.parametrize.remove_parametrizations"
        raise _computed(layer, "parametrized", f"call {remedy} first")
    layer, _, last = name.rpartition(".")
    for ending, other, how, remedy in _COMPUTED:
        partner = state.get(name.removesuffix(ending) + other) if last.endswith(ending) else None
        # Attention layers have a weight_v and a weight_g too, but a norm is one number for a unit.
        if partner is not None and (other != "_g" or sum(size > 1 for size in partner.shape) < 2):
            raise _computed(layer, how, f"call {remedy} first")


def _computes(model: nn.Module, layer: str, stem: str) -> bool:
    """Whether the layer derives `stem` from several tensors named after it, by any other means."""
    if "weight" not in stem:
        return False
    try:
        module = model.get_submodule(layer)
    except AttributeError:  # a hook has renamed it
        return False
    parts = [
        name for name in (*module._parameters, *module._buffers) if name.startswith(f"{stem}_")
    ]
    return len(parts) > 1 and (
        isinstance(module.__dict__.get(stem), Tensor)
        or isinstance(getattr(type(module), stem, None), property)
    )


def _computed(layer: str, how: str, remedy: str) -> ValueError:
    return ValueError(
        f"the weight of {_describe(layer)} is {how}, so it is computed from the stored tensors, "
        f"and shuffling those would not permute it; {remedy}. {_OVERRIDE}"
    )


def _describe(layer: str) -> str:
    return f"layer {layer!r}" if layer else "the top layer"
