"""Recognises layers whose stored tensors are not the weights that they compute with.

Shuffling each of those tensors by itself would change the weight's values, not permute them.
"""

from collections.abc import Collection

import torch
from torch import Tensor, nn

from batchops._permutations.memory import PLAIN_TYPES
from batchops._weights.state import Model, State

# How a tensor's name ends, how its partner's does, what they show, and how to get one weight back.
_PARTNERS = [
    ("_orig", "_mask", "pruned", "call torch.nn.utils.prune.remove"),
    ("_orig", "_u", "under spectral norm", "call torch.nn.utils.remove_spectral_norm"),
    ("_v", "_g", "under weight norm", "call torch.nn.utils.remove_weight_norm"),
    ("_mask", "", "masked", "multiply the mask into it and remove the mask"),
]
# What bitsandbytes, GPTQ, AWQ, quanto and float8 checkpoints keep as, or beside, a packed weight.
_PACKED = ("weight.absmax", "weight.quant_map", "weight._scale", "weight_packed", "qweight")
_SCALES = ("weight_scale", "weight_scale_inv", "SCB")
_MATRIX_LAYERS = (nn.Linear, nn.Bilinear, nn.Embedding, nn.modules.conv._ConvNd)
_OVERRIDE = "To shuffle the stored tensors as they are, name them with select="


def require_stored_as_used(model: Model, state: State, chosen: Collection[str]) -> None:
    if isinstance(model, torch.jit.ScriptModule):
        _require_weights_in_state(model)
    for name in state:
        if name.endswith(_PACKED + _SCALES):
            _require_unpacked(name, state, chosen)
        elif "parametrizations." in name:
            _require_unparametrized(model, name, name in chosen)
    for name in chosen:
        # bitsandbytes marks its parameters, which is all that named_parameters() shows.
        if type(state[name]) not in PLAIN_TYPES and any(
            getattr(state[name], mark, None) is not None for mark in ("quant_state", "SCB")
        ):
            raise _packed(name.rpartition(".")[0], name)
    # Nearly every tensor is called just "weight", and is then the weight itself.
    others = [name for name in chosen if name.rpartition(".")[2] != "weight"]
    for name in others:
        _require_no_partner(state, name)
    for name in others:
        layer, _, last = name.rpartition(".")
        if last.endswith("_orig"):  # named_parameters() leaves out the buffers beside it
            raise _computed(layer, "pruned or normalised by a hook", "remove the hook")
        if _computes(_submodule(model, layer), last.rpartition("_")[0]):
            raise _computed(layer, f"made from {last} and others", "store it as one parameter")


def _require_weights_in_state(model: torch.jit.ScriptModule) -> None:
    """TorchScript hides frozen and quantized weights from state_dict()."""
    is_frozen = not hasattr(model, "training")
    if is_frozen or any(hasattr(module, "_packed_params") for module in model.modules()):
        raise ValueError(
            "this TorchScript module is frozen or quantized, so its weights cannot be reached; "
            "shuffle the model before that"
        )


def _require_unpacked(name: str, state: State, chosen: Collection[str]) -> None:
    for ending in _PACKED + _SCALES:
        if f".{name}".endswith(f".{ending}"):
            prefix = name.removesuffix(ending)
            weight = f"{prefix}weight"
            # A float weight beside a scale is the weight itself, as in some normalised layers.
            if ending in _PACKED or (weight in chosen and state[weight].dtype.itemsize == 1):
                raise _packed(prefix[:-1], name)


def _require_unparametrized(model: Model, name: str, is_chosen: bool) -> None:
    layer, found, rest = f".{name}".partition(".parametrizations.")
    # A matrix may be computed from vectors, which the default does not choose.
    is_matrix = rest.startswith("weight.") and isinstance(
        _submodule(model, layer[1:]), _MATRIX_LAYERS
    )
    if found and (is_chosen or is_matrix):
        remedy = "call torch.nn.utils.parametrize.remove_parametrizations"
        raise _computed(layer[1:], "parametrized", remedy)


def _require_no_partner(state: State, name: str) -> None:
    for ending, other, how, remedy in _PARTNERS:
        partner = state.get(name.removesuffix(ending) + other) if name.endswith(ending) else None
        # Attention layers have a weight_v and a weight_g too, but a norm is one number for a unit.
        if partner is not None and (other != "_g" or sum(size > 1 for size in partner.shape) < 2):
            raise _computed(name.rpartition(".")[0], how, remedy)


def _submodule(model: Model, layer: str) -> nn.Module | None:
    try:
        return model.get_submodule(layer) if isinstance(model, nn.Module) else None
    except AttributeError:  # a hook has renamed it
        return None


def _computes(module: nn.Module | None, stem: str) -> bool:
    """Whether the layer derives `stem` from several tensors named after it, by any other means."""
    if module is None or "weight" not in stem:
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
        f"and shuffling those would not permute it; {remedy} first. {_OVERRIDE}"
    )


def _packed(layer: str, sign: str) -> ValueError:
    return ValueError(
        f"the weight of {_describe(layer)} is packed or quantized, as {sign} shows; "
        f"shuffle the model before it is quantized, or dequantize it. {_OVERRIDE}"
    )


def _describe(layer: str) -> str:
    return f"layer {layer!r}" if layer else "the top layer"
