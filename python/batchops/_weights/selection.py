"""Which tensors to shuffle, and in which mode."""

from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from batchops import _C
from batchops._weights.state import State, has_two_dims, read_state

LinearMode = Literal["unit", "transposed_unit", "tensor", "rows", "columns"]
Select = str | Iterable[str] | Mapping[str, str | None] | Callable[[str, Tensor], bool] | None


class Choice(NamedTuple):
    precedence: int  # among the names of a tie, the lowest sets the mode
    mode: str | None  # None leaves it to `conv` and `linear`


def require_mode(mode: Any, argument: str) -> None:
    """The op knows which names are modes."""
    if not isinstance(mode, str) or not mode:
        raise TypeError(f"{argument} must be the name of a mode, but is {mode!r}")


def choose(state: State, select: Select, inverse: bool) -> dict[str, Choice]:
    if select is None or callable(select):
        return _choose(state, select)
    globs = _read_globs(select)
    chosen = _choose(state, globs)
    for glob in globs:
        if inverse and isinstance(state.get(glob), (Tensor, np.ndarray)) and glob not in chosen:
            raise ValueError(
                f"select names {glob}, but a glob takes only tensors of two or more dims, so it "
                "would stay shuffled; pass a function, or use the record's restore"
            )
        if not any(_matches(name, glob) for name in state):
            raise ValueError(
                f"select has {glob!r}, which matches no name; a glob must match the whole of one, "
                f"such as {list(state)[:3]}"
            )
    return chosen


def _read_globs(select: Any) -> dict[str, str | None]:
    if isinstance(select, str):
        return {select: None}
    if not isinstance(select, Iterable):
        raise TypeError(f"select must be globs or a function, not {type(select).__name__}")
    items = select.items() if isinstance(select, Mapping) else [(glob, None) for glob in select]
    for glob, mode in items:
        if not isinstance(glob, str):
            raise TypeError(f"select must hold globs, but has a {type(glob).__name__}")
        if mode is not None:
            require_mode(mode, f"select[{glob!r}]")
            if not is_dynamo_compiling():  # the op would miss a mode that no tensor ends up with
                _C.weight_roles(f"select[{glob!r}]", (2, 2, 2), mode)
    return dict(items)


def _choose(state: State, select: Any) -> dict[str, Choice]:
    chosen, by_default = {}, Choice(0, None)
    for name, value in state.items():
        if not isinstance(value, Tensor) and isinstance(value, (Mapping, nn.Module)):
            # A module's own extra state is no weight of it.
            if not name.endswith("_extra_state") and _choose(read_state(value), select):
                raise ValueError(
                    f"{name!r} holds a nested state dict or module; pass that one instead"
                )
        elif not isinstance(value, Tensor) and _is_packed_by_torch(name, value):
            if select is None or (not callable(select) and any(_matches(name, g) for g in select)):
                raise ValueError(
                    f"{name} holds quantized weights, which cannot be shuffled; "
                    "shuffle the model before it is quantized"
                )
        elif select is None:
            if "weight" in name and has_two_dims(value):
                chosen[name] = by_default
        elif callable(select):
            if isinstance(value, (Tensor, np.ndarray)) and select(name, value):
                chosen[name] = by_default
        elif has_two_dims(value):
            for precedence, (glob, mode) in enumerate(select.items()):
                if _matches(name, glob):
                    chosen[name] = Choice(precedence, mode)
                    break
    return chosen


def _is_packed_by_torch(name: str, value: Any) -> bool:
    if not isinstance(value, tuple):
        return isinstance(value, torch.ScriptObject)
    is_quantized = any(getattr(each, "is_quantized", False) for each in value)
    return is_quantized or name.endswith("_packed_params")


def _matches(name: str, glob: str) -> bool:
    return name == glob or fnmatchcase(name, glob)


# Dynamo cannot trace fnmatch. This is what torch.compiler.assume_constant_result does, without the
# second that it takes to import Dynamo.
_matches._dynamo_marked_constant = True  # type: ignore[attr-defined]
