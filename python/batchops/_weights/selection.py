"""Which tensors to shuffle, and in which mode."""

from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any, Literal, NamedTuple

import numpy as np
from torch import Tensor, nn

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


def choose(state: State, select: Select) -> dict[str, Choice]:
    if select is None or callable(select):
        return _choose(state, select)
    globs = _read_globs(select)
    chosen = _choose(state, globs)
    for glob in globs:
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


def _matches(name: str, glob: str) -> bool:
    return name == glob or fnmatchcase(name, glob)


# Dynamo cannot trace fnmatch. This is what torch.compiler.assume_constant_result does, without the
# second that it takes to import Dynamo.
_matches._dynamo_marked_constant = True  # type: ignore[attr-defined]
