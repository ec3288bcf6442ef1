"""Which code is trusted to depend on its arguments alone, and which objects hide state."""

import collections
import enum
import functools
import logging
import re
import sys
import types
import typing

import numpy as np
import torch

_TRUSTED = {
    *("torch", "numpy", "math", "cmath", "operator", "functools", "itertools", "collections"),
    *("builtins", "typing", "types", "abc", "enum", "numbers", "copy", "dataclasses"),
    *("contextlib", "warnings", "logging", "weakref", "argparse", "batchops"),
}
_IMPURE = re.compile(
    r"builtins\.(open|input|eval|exec|globals|id|hash|__import__)$"
    r"|argparse\.(?!Namespace$|__contains__$|__eq__$)"
    r"|numpy\.(.*\.)?(random|load|genfromtxt|fromfile|memmap)"
    r"|torch\.(.*\.)?(distributed|load$|from_file|initial_seed|get_(num|default|autocast)"
    r"|is_inference_mode|are_deterministic)"
)
# Layers are followed like the user's own code, to learn which of their attributes they read.
_LAYERS = re.compile(
    r"torch\.nn\.(modules\.(?!module$|container$)|utils\.parametriz)|batchops\._derivatives\.mlp"
)
_NO_LOGIC = re.compile(
    r"(batchops.*|builtins|argparse|abc|typing|types|torch|torch\._C)$"
    r"|torch\.nn\.(modules|parameter|utils\.parametriz)"
)
_TRANSPARENT = {
    *(object, dict, list, tuple, collections.OrderedDict, collections.defaultdict),
    *(types.SimpleNamespace, functools.partial, typing.Generic, torch.Tensor.__base__),
    torch._C._FunctionBase,
}
_IMMUTABLE_TYPE, _HEAP_TYPE = 1 << 8, 1 << 9

# Immutable things, compared by value and by identity.
VALUES = (int, float, complex, str, bytes, range, np.generic, np.dtype, torch.device, torch.Size)
SINGLETONS = (
    *(type(None), type(...), type(NotImplemented), enum.Enum, logging.Logger, np.ufunc),
    *(torch.dtype, torch.layout, torch.memory_format, type(np.concatenate)),
    *(types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType),
    *(types.GetSetDescriptorType, types.MemberDescriptorType),
    type(collections.namedtuple("Pair", "first").first),  # type: ignore[attr-defined]
)


def is_value(value: object) -> bool:
    if isinstance(value, (tuple, frozenset)):
        return all(map(is_value, value))
    return isinstance(value, (*VALUES, *SINGLETONS))


def _package(module: str | None) -> str:
    return str(module).partition(".")[0]


def is_trusted(module: str | None) -> bool:
    package = _package(module)
    return package in _TRUSTED or package in ("_operator", "_functools", "_warnings", "_abc")


def is_layer_code(module: str | None) -> bool:
    return bool(_LAYERS.match(str(module)))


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
