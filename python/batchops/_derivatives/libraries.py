"""Which code is trusted to depend on its arguments alone, and which objects hide state."""

import collections
import functools
import re
import sys
import types
import typing

import torch

_TRUSTED = {
    *("torch", "numpy", "math", "cmath", "operator", "functools", "itertools", "collections"),
    *("builtins", "typing", "types", "abc", "enum", "numbers", "copy", "dataclasses"),
    *("contextlib", "warnings", "logging"),
}
_IMPURE = re.compile(
    r"builtins\.(open|input|eval|exec|globals|id|hash|__import__)$"
    r"|numpy\.(.*\.)?(random|load|genfromtxt|fromfile|memmap)"
    r"|torch\.(.*\.)?(backends|distributed|load$|from_file|initial_seed|get_(num|default|autocast)"
    r"|is_(autocast|inference_mode)|are_deterministic)"
)
# Layers are followed like the user's own code, to learn which of their attributes they read.
_LAYERS = re.compile(r"torch\.nn\.(modules\.(?!module$|container$)|utils\.parametriz)")
_NO_LOGIC = re.compile(
    r"(builtins|abc|typing|types|torch|torch\._C)$"
    r"|torch\.nn\.(modules|parameter|utils\.parametriz)"
)
_TRANSPARENT = {
    *(object, dict, list, tuple, collections.OrderedDict, collections.defaultdict),
    *(types.SimpleNamespace, functools.partial, typing.Generic, torch.Tensor.__base__),
    torch._C._FunctionBase,
}
_IMMUTABLE_TYPE, _HEAP_TYPE = 1 << 8, 1 << 9


def _package(module: str | None) -> str:
    return (module or "").partition(".")[0]


def is_trusted(module: str | None) -> bool:
    package = _package(module)
    return package in _TRUSTED or package in ("_operator", "_functools", "_warnings", "_abc")


def is_layer_code(module: str | None) -> bool:
    return bool(_LAYERS.match(module or ""))


def has_library_logic(cls: type) -> bool:
    """Whether a base class is code that is not followed, which may use any attribute or method."""
    return any(
        is_trusted(base.__module__) and not _NO_LOGIC.match(base.__module__) for base in cls.__mro__
    )


def is_impure(module: str | None, name: str) -> bool:
    """Whether this library function, class or module can answer differently each time."""
    if is_trusted(module):
        return bool(_IMPURE.match(f"{module}.{name}"))
    return _package(module) in sys.stdlib_module_names


def hides_state(cls: type) -> bool:
    """Whether instances have native fields, which no guard can see."""
    return any(
        base.__flags__ & _IMMUTABLE_TYPE
        or not base.__flags__ & _HEAP_TYPE
        or isinstance(vars(base).get("__new__"), types.BuiltinFunctionType)
        for base in cls.__mro__
        if base not in _TRANSPARENT
    )
