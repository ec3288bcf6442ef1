"""The table from torch functions to the rules that apply them to symbols."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from batchops._derivatives.symbols import Symbol

Rule = TypeVar("Rule", bound=Callable[..., Any])

# Keyed by the function itself, so that someone else's op of the same name is not mistaken for it.
# A rule takes torch's own arguments; any that it does not list make the call unfusable.
RULES: dict[object, Callable[..., Any]] = {}
ELEMENTWISE: set[object] = set()
IN_PLACE: set[object] = set()


def spellings(name: str) -> list[object]:
    """The functions, methods and properties of this name."""
    found = [vars(owner).get(name) for owner in (torch, functional, torch.special)]
    member = getattr(Tensor, name, None)
    found.append(member.__get__ if inspect.isdatadescriptor(member) else member)  # type: ignore[union-attr]
    return [function for function in found if callable(function)]


def _in_place(apply: Callable[..., Symbol]) -> Callable[..., Symbol]:
    def write(x: Symbol, *args: Any, **kwargs: Any) -> Symbol:
        x.origin.overwrite(x, apply(x, *args, **kwargs))
        return x

    return write


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(apply: Rule) -> Rule:
        RULES.update((function, apply) for name in names for function in spellings(name))
        return apply

    return register


def elementwise(*names: str) -> Callable[[Rule], Rule]:
    """Registers a rule along with its operator and in-place forms."""

    def register(apply: Rule) -> Rule:
        write = _in_place(apply)

        def either(*args: Any, inplace: bool = False, **kwargs: Any) -> Any:
            return (write if inplace else apply)(*args, **kwargs)

        for name in names:
            rule(name, f"__{name}__")(either)
            rule(f"{name}_", f"__i{name}__")(write)
            IN_PLACE.update(spellings(f"{name}_"), spellings(f"__i{name}__"))
            ELEMENTWISE.update(spellings(name), spellings(f"__{name}__"), IN_PLACE)
        return apply

    return register
