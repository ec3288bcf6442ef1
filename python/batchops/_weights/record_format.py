"""What a shuffle's record holds, and its stored format, which docs/weights.md specifies."""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from batchops import _C
from batchops._arguments import as_int
from batchops._weights.jobs import Options
from batchops._weights.selection import Choice
from batchops._weights.ties import Layout, Weight

FORMAT = 1
Value = TypeVar("Value")


class Shuffle(NamedTuple):
    weights: list[Weight]
    skipped: list[str]
    overlaps: list[tuple[str, str]]
    seed: int | Tensor
    options: Options
    # From a compiled call: what the weights were described from.
    traced: tuple[dict[str, Tensor], dict[str, Choice]] | None = None


def write(shuffle: Shuffle) -> dict[str, Any]:
    options = shuffle.options

    def view(name: str, layout: Layout) -> dict[str, Any]:
        return {"name": name, "shape": list(layout[0]), "strides": list(layout[1])}

    def entry(weight: Weight) -> dict[str, Any]:
        layout = weight.layouts[weight.name]
        return {
            **view(weight.name, layout),
            "mode": weight.mode or _C.weight_mode(layout[0], options.conv, options.linear),
            "ties": [view(*tie) for tie in weight.layouts.items() if tie[0] != weight.name],
        }

    return {
        "format": FORMAT,
        "seed": int(shuffle.seed),
        "inverse": options.inverse,
        "weights": [entry(weight) for weight in shuffle.weights],
        "overlaps": [list(pair) for pair in shuffle.overlaps],
        "skipped": list(shuffle.skipped),
    }


def read(data: Mapping[str, Any]) -> Shuffle:
    if not isinstance(data, Mapping):
        raise TypeError(f"data must be a dict from to_dict(), not {type(data).__name__}")
    if (number := _field(data, "format", int)) != FORMAT:
        raise ValueError(
            f"the record has format {number}, but this release reads {FORMAT}; upgrade batchops"
        )
    weights = [_read_weight(entry) for entry in _items(data, "weights", Mapping)]
    names = [name for weight in weights for name in weight.layouts]
    if len(set(names)) < len(names):
        raise ValueError("the record is damaged: it lists a name twice")
    seed = as_int(_field(data, "seed", int), "the record's seed", limit=2**64)
    # Each weight has a mode of its own, so the defaults do not matter.
    options = Options("tensor", "tensor", _field(data, "inverse", bool))
    overlaps = _items(data, "overlaps", list)
    if any([type(name) for name in pair] != [str, str] for pair in overlaps):
        raise ValueError("the record is damaged: each of its overlaps must be two names")
    pairs = [(one, other) for one, other in overlaps]
    return Shuffle(weights, _items(data, "skipped", str), pairs, seed, options)


def _read_weight(entry: Mapping[str, Any]) -> Weight:
    layouts = {}
    for view in [entry, *_items(entry, "ties", Mapping)]:
        shape, strides = (tuple(_items(view, field, int)) for field in ("shape", "strides"))
        if len(shape) != len(strides):
            raise ValueError("the record is damaged: a shape and its strides differ in length")
        layouts[_field(view, "name", str)] = shape, strides
    name, mode = entry["name"], _field(entry, "mode", str)
    _C.weight_roles(name, layouts[name][0], mode)  # refuses a mode that does not exist or fit
    return Weight(name, mode, layouts)


def _field(data: Mapping[str, Any], field: str, kind: type[Value]) -> Value:
    return _checked(data.get(field), field, kind)


def _items(data: Mapping[str, Any], field: str, kind: Any) -> list[Any]:
    return [_checked(item, f"item of {field}", kind) for item in _field(data, field, list)]


def _checked(value: Any, what: str, kind: type[Value]) -> Value:
    if not isinstance(value, kind) or (isinstance(value, bool) and kind is not bool):
        raise ValueError(
            f"the record is damaged: its {what} must be of type {kind.__name__}, "
            f"but is {value!r:.60}"
        )
    return value
