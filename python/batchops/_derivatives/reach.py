"""Finds everything that a model's Python code can reach, and guards it.

The walk starts at the model and follows functions to their globals, closures and defaults, and
objects to the attributes whose names appear in any function found, until nothing new turns up.
It runs none of the model's code, so it covers the branches that this call will not take too.
"""

import builtins
import collections
import enum
import functools
import sys
import types
import weakref
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.nn.utils.weight_norm import WeightNorm

from batchops._C import Op
from batchops._derivatives.bytecode import names_in
from batchops._derivatives.guards import ABSENT, GuardWriter
from batchops._derivatives.libraries import (
    SINGLETONS,
    VALUES,
    has_library_logic,
    hides_state,
    is_impure,
    is_layer_code,
    is_trusted,
    is_value,
)
from batchops._derivatives.names import IMPLICIT, Namespace, Vocabulary
from batchops._derivatives.snapshot import Snapshot, contents, is_generator

_MAX_STEPS = 50_000
_MAX_ARRAY_BYTES = 1 << 20
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_MEMBERS = ("_parameters", "_buffers", "_modules")
_NEVER_CALLED = {"__init__", "__new__", "__repr__", "__setstate__", "__getstate__", "__del__"}
_PARTS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset"),
    slice: ("start", "stop", "step"),
}


def _array_facts(array: np.ndarray) -> tuple[object, ...]:
    return array.shape, array.dtype, array.tobytes()


def _class_attribute(cls: type, name: str) -> Any:
    return next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), ABSENT)


class Reach:
    """What the object in one slot can reach."""

    def __init__(self, writer: GuardWriter, root: object, slot: int) -> None:
        self.writer = writer
        self.tensors: dict[int, tuple[Tensor, int]] = {}  # by id, with the slot
        self.modules: dict[int, tuple[nn.Module, str]] = {}  # by id, with a dotted name
        self.unguarded: str | None = None  # something reachable that can change unseen
        self.hook: str | None = None
        self.libraries: set[str] = set()  # the Python modules of the functions and classes found
        self.snapshot = Snapshot()
        self.vocabulary = Vocabulary()
        self.recomputed: set[str] = set()  # attributes that weight_norm sets on every call
        self._seen: dict[int, tuple[object, int]] = {}
        self._classes: dict[type, int] = {}
        self._constructed: set[type] = set()
        self._limit = _MAX_STEPS
        self._queue = collections.deque([(root, slot, "")])

        for kind in _HOOKS:
            hooks = getattr(nn.modules.module, f"_global{kind}")
            self._hooks(hooks, writer.load(Op.CONSTANT, 0, hooks), "every module")
        while self._queue and len(writer) < self._limit:
            self._visit(*self._queue.popleft())
            if not self._queue:
                self.vocabulary.follow()
        if self._queue:
            self._give_up("more objects than are worth guarding")

    @property
    def holds_compiled_code(self) -> bool:
        return "torch._dynamo.eval_frame" in self.libraries

    def outermost_modules(self) -> dict[str, nn.Module]:
        modules = self.modules.values()
        inner = {id(child) for module, _ in modules for child in module.children()}
        return {name: module for module, name in modules if id(module) not in inner}

    def restore(self) -> set[str]:
        """Undoes what running the model did to Python objects, and names what it changed."""
        written = self.vocabulary.written()
        names = None if written is None else written | self.recomputed
        return self.snapshot.restore(names) - self.recomputed

    def _add(self, value: object, op: Op, source: int, operand: object, name: str) -> None:
        self._queue.append((value, self.writer.load(op, source, operand), name))

    def _add_attribute(self, owner: object, slot: int, attribute: str, name: str) -> None:
        self._add(getattr(owner, attribute, ABSENT), Op.ATTRIBUTE, slot, attribute, name)

    def _give_up(self, name: str) -> None:
        self.unguarded = self.unguarded or name
        # The walk will now be repeated on every call, and goes on only to fill the snapshot.
        self._limit = min(self._limit, len(self.writer) + _MAX_STEPS // 10)

    def _visit(self, value: Any, slot: int, name: str) -> None:
        writer, cls = self.writer, type(value)
        if value is ABSENT:
            writer.test(Op.ABSENT, slot)
        elif issubclass(cls, SINGLETONS):
            writer.test(Op.IS, slot, value)
            if issubclass(cls, enum.Enum):
                self._class(cls, slot, Op.TYPE)
                for part in ("_name_", "_value_"):
                    self._add_attribute(value, slot, part, name)
        elif issubclass(cls, VALUES) or (cls is frozenset and is_value(value)):
            writer.test(Op.EQUALS, slot, value)
            self.vocabulary.add_strings(value if isinstance(value, frozenset) else [value])
        elif cls is tuple:
            self._elements(value, slot, name)
        elif cls is weakref.ref:
            writer.test_type(slot, value)
            self._add(value(), Op.APPLY, slot, weakref.ref.__call__, name)
        elif cls in _PARTS:
            writer.test_type(slot, value)
            for part in _PARTS[cls]:
                self._add_attribute(value, slot, part, name)
        elif issubclass(cls, (types.BuiltinFunctionType, types.MethodWrapperType)):
            self._native_function(value, slot, name)
        elif issubclass(cls, type):
            writer.test(Op.IS_REFERENT, slot, weakref.ref(value))
            self._class(value, slot, Op.CONSTANT, constructed=True)
        elif id(value) in self._seen:
            writer.test(Op.SAME, slot, self._seen[id(value)][1])
        else:
            self._seen[id(value)] = (value, slot)
            if cls is types.FunctionType:
                self._function(value, slot, name)
            elif issubclass(cls, types.ModuleType):
                self._python_module(value, slot)
            else:
                self._object(value, slot, name)

    def _elements(self, values: Any, slot: int, name: str) -> None:
        for index, element in enumerate(self.writer.elements(slot, len(values))):
            self._queue.append((values[index], element, f"{name}.{index}"))

    def _entries(self, entries: dict[Any, Any], slot: int, name: str) -> None:
        if not all(map(is_value, entries)):
            self._give_up(f"the keys of {name}")
        self.snapshot.keep_container(entries)
        self.vocabulary.add_strings(entries)
        slots = self.writer.values(slot, list(entries))
        for (key, value), entry in zip(entries.items(), slots, strict=True):
            self._queue.append((value, entry, f"{name}.{key}".lstrip(".")))

    def _hooks(self, hooks: dict[int, Any], slot: int, owner: str) -> None:
        self._entries(hooks, slot, "hook")
        for hook in hooks.values():
            if type(hook) is WeightNorm:
                self.recomputed.add(hook.name)
            else:
                self.hook = f"there is a hook on {owner}"

    def _native_function(self, function: Any, slot: int, name: str) -> None:
        owner, module = function.__self__, getattr(function, "__module__", None)
        if module is None and not isinstance(owner, (types.ModuleType, type, type(None))):
            self.writer.test_type(slot, function)
            self._add_attribute(function, slot, "__name__", name)
            self._add_attribute(function, slot, "__self__", name)
            return
        self.writer.test(Op.EQUALS, slot, function)
        module = module or getattr(owner, "__module__", None)
        if not is_trusted(module) or is_impure(module, function.__name__):
            self._give_up(f"{module}.{function.__name__}")

    def _function(self, function: Any, slot: int, name: str) -> None:
        writer, module = self.writer, function.__globals__.get("__name__")
        library = is_trusted(module)
        self.libraries.add(module)
        follow = not library or (is_layer_code(module) and function.__name__ != "__init__")
        if is_impure(module, function.__name__):
            self._give_up(f"{module}.{function.__name__}")
            return
        if not follow and not function.__closure__:
            writer.test(Op.IS, slot, function)
            return
        code = writer.load(Op.FUNCTION, slot, count=5)
        writer.test(Op.IS, code, function.__code__)
        if not follow and hasattr(function, "__wrapped__"):
            self._add_attribute(function, slot, "__wrapped__", name)
            return
        for offset, defaults in ((2, function.__defaults__), (3, function.__kwdefaults__)):
            self._queue.append((defaults or ABSENT, code + offset, "a default"))
        if function.__closure__:
            cells = writer.elements(code + 4, len(function.__closure__))
            variables = function.__code__.co_freevars
            for variable, cell, at in zip(variables, function.__closure__, cells, strict=True):
                if variable != "__class__":
                    self.snapshot.keep_cell(cell)
                    self._add(contents(cell), Op.CELL, at, None, variable)
        if not library:
            writer.distinct.append(slot)
            self._attributes(function, slot, name)
        if follow:
            self._code(function, code + 1, library)

    def _code(self, function: Any, globals_slot: int, library: bool) -> None:
        names, scope = names_in(function.__code__), function.__globals__
        self.vocabulary.add_code(names, library)
        if not names.stored.isdisjoint(names.globals):
            self.snapshot.keep_namespace(scope)
        for name in names.globals:
            self._add(scope.get(name, ABSENT), Op.ITEM, globals_slot, name, name)
            if name not in scope and name in vars(builtins) and not library:
                everywhere = self.writer.load(Op.CONSTANT, 0, vars(builtins))
                self._add(vars(builtins)[name], Op.ITEM, everywhere, name, name)
        for name in names.imports:
            if name not in sys.modules:
                self._give_up(f"the import of {name or '.'}")
            for module in {name, name.partition(".")[0]} & sys.modules.keys():
                modules = self.writer.load(Op.CONSTANT, 0, sys.modules)
                self._add(sys.modules[module], Op.ITEM, modules, module, module)

    def _python_module(self, module: types.ModuleType, slot: int) -> None:
        scope, library = vars(module), is_trusted(module.__name__)
        if is_impure(module.__name__, "") or (not library and "__getattr__" in scope):
            self._give_up(module.__name__)
        self.writer.test(Op.IS_REFERENT, slot, weakref.ref(module))
        entries = self.writer.load(Op.VARS, slot)
        if not library:
            self.snapshot.keep_namespace(scope)

        def follow(name: str) -> None:
            if name == "random" and module is np:
                np.random  # noqa: B018  (imported on first use)
            self._add(scope.get(name, ABSENT), Op.ITEM, entries, name, name)

        present = {*scope, "random"} - IMPLICIT if module is np else scope.keys() - IMPLICIT
        public = [] if library else [name for name in scope if not name.startswith("__")]
        self.vocabulary.namespaces.append(
            Namespace(follow, present, public, guard_absent=not library)
        )

    def _class(self, cls: type, slot: int, how: Op, constructed: bool = False) -> None:
        """Follows the class in `slot`, or with `how` TYPE, the class of the object there."""
        own = [base for base in cls.__mro__ if not is_trusted(base.__module__)]
        if constructed and (
            is_impure(cls.__module__, cls.__name__)
            or (own and hides_state(cls) and not issubclass(cls, enum.Enum))
        ):
            self._give_up(cls.__qualname__)
        if cls.__module__ == "builtins":
            return
        if cls not in self._classes:
            self._classes[cls] = self.writer.load(Op.TYPE, slot) if how == Op.TYPE else slot
        elif not constructed or cls in self._constructed:
            return
        if constructed:
            self._constructed.add(cls)
        slot = self._classes[cls]

        def follow(name: str) -> None:
            self._add(_class_attribute(cls, name), Op.CLASS_ATTRIBUTE, slot, name, name)

        defined = {name for base in own for name in vars(base)}
        special = {name for name in defined if name.startswith("__") and "annotate" not in name}
        for name in sorted(special if constructed else special - _NEVER_CALLED):
            if callable(_class_attribute(cls, name)) and name not in IMPLICIT:
                follow(name)
        if has_library_logic(cls):
            self.vocabulary.read |= defined - special
        tensor = issubclass(cls, Tensor)
        present = set(dir(cls)) - IMPLICIT if tensor else set()
        self.vocabulary.namespaces.append(Namespace(follow, present, defined - special, not tensor))
        if own:
            for base in own:
                self.snapshot.keep_namespace(vars(base), base)
            self.vocabulary.namespaces.append(
                Namespace(lambda _: self._bases(cls, slot), {"super"}, ())
            )

    def _bases(self, cls: type, slot: int) -> None:
        order = self.writer.load(Op.ATTRIBUTE, slot, "__mro__")
        for base, at in zip(
            cls.__mro__, self.writer.elements(order, len(cls.__mro__)), strict=True
        ):
            self.writer.test(Op.IS_REFERENT, at, weakref.ref(base))
            self._class(base, at, Op.CONSTANT)
        self._queue.append((None, self.writer.load(Op.CONSTANT), ""))  # makes the walk go on

    def _object(self, value: Any, slot: int, name: str) -> None:
        writer, cls = self.writer, type(value)
        writer.test_type(slot, value)
        if cls is np.ndarray and value.nbytes <= _MAX_ARRAY_BYTES and not value.dtype.hasobject:
            writer.test(Op.EQUALS, writer.load(Op.APPLY, slot, _array_facts), _array_facts(value))
            return
        if cls in (set, collections.deque):
            self.snapshot.keep_container(value)
            self._add(tuple(value), Op.APPLY, slot, tuple, name)
            return
        if is_generator(value):
            self.snapshot.keep_generator(value)
        if hides_state(cls) or is_impure(cls.__module__, cls.__name__):
            self._give_up(f"{name or 'the model'} (a {cls.__name__})")
            if not isinstance(value, nn.Module):
                return
        self.libraries.add(cls.__module__)
        self._class(cls, slot, Op.TYPE)
        if isinstance(value, dict):
            self._entries(value, slot, name)
        elif isinstance(value, (list, tuple)):
            self._elements(value, slot, name)
            if isinstance(value, list):
                self.snapshot.keep_container(value)
        elif isinstance(value, functools.partial):
            for part in ("func", "args", "keywords"):
                self._add_attribute(value, slot, part, name)
        else:
            writer.distinct.append(slot)
        if isinstance(value, Tensor):
            self.tensors[id(value)] = (value, slot)
        for base in cls.__mro__:
            if "__slots__" in vars(base):
                for attribute, member in vars(base).items():
                    if isinstance(member, types.MemberDescriptorType):
                        self._add_attribute(value, slot, attribute, attribute)
        if cls.__dictoffset__:
            self._attributes(value, slot, name)

    def _attributes(self, owner: object, slot: int, name: str) -> None:
        writer, scope = self.writer, object.__getattribute__(owner, "__dict__")
        slots = dict(zip(scope, writer.values(writer.load(Op.VARS, slot), scope), strict=True))
        self.snapshot.keep_namespace(scope)

        def follow(attribute: str) -> None:
            self._queue.append(
                (scope[attribute], slots[attribute], f"{name}.{attribute}".lstrip("."))
            )

        present = set(scope)
        whole = has_library_logic(type(owner))
        if isinstance(owner, nn.Module):
            self.modules[id(owner)] = (owner, name)
            if whole:
                self.vocabulary.read.update(key for key, value in scope.items() if is_value(value))
            whole = isinstance(owner, (nn.ParameterList, nn.ParameterDict))
            self.vocabulary.read.update({"_compiled_call_impl"} & present)
            for kind in present.intersection(_HOOKS):
                owner_name = f"{type(owner).__name__} {name!r}" if name else "the model"
                self._hooks(scope[kind], slots[kind], owner_name)
            for kind in filter(present.__contains__, _MEMBERS):
                if isinstance(scope[kind], dict):
                    self._entries(scope[kind], slots[kind], name)
                else:
                    self._give_up("a TorchScript module")
            present -= {*_HOOKS, *_MEMBERS}
        if whole:
            for attribute in present:
                follow(attribute)
        elif present:
            self.vocabulary.namespaces.append(Namespace(follow, present, present))
