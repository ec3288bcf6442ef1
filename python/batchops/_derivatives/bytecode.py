"""Which names a piece of code can read and write, whichever branches it takes."""

import dis
import functools
from dataclasses import dataclass, field
from types import CodeType

_BY_NAME = {"getattr", "hasattr"}
_COMPUTING = {
    *("getattr", "hasattr", "setattr", "delattr", "attrgetter", "methodcaller"),
    *("__getattr__", "__getattribute__", "__setattr__"),
}
_LISTING = {"vars", "dir", "asdict", "astuple", "__dict__", "__dataclass_fields__"}
_VARIABLE_LOADS = ("LOAD_FAST", "LOAD_FAST_BORROW", "LOAD_FAST_CHECK", "LOAD_DEREF", "LOAD_GLOBAL")


@dataclass
class Names:
    globals: dict[str, None] = field(default_factory=dict)  # read or written, in order
    attributes: set[str] = field(default_factory=set)  # read
    stored: set[str] = field(default_factory=set)  # attributes and globals written
    imports: set[str] = field(default_factory=set)
    strings: set[str] = field(default_factory=set)
    computes_names: bool = False  # whether it passes getattr or the like a name that is no literal
    lists_names: bool = False  # whether it can go through all of an object's attributes


def _literal_name(arguments: list[dis.Instruction]) -> str | None:
    """The name in `getattr(a.b, "name")` or `getattr(a.b, "name", constant)`."""
    if arguments[0].opname not in _VARIABLE_LOADS:
        return None
    end = next(i for i in range(1, len(arguments)) if arguments[i].opname != "LOAD_ATTR")
    name, *rest = arguments[end : end + 3]
    if name.opname != "LOAD_CONST" or not isinstance(name.argval, str):
        return None
    call = rest[1] if rest[0].opname in ("LOAD_CONST", "LOAD_SMALL_INT") else rest[0]
    return name.argval if "CALL" in call.opname else None


def _scan(code: CodeType, names: Names) -> None:
    instructions = list(dis.get_instructions(code))
    for position, instruction in enumerate(instructions):
        if instruction.opcode not in dis.hasname:
            continue
        op, name = instruction.opname, instruction.argval
        writes = op.startswith(("STORE", "DELETE"))
        if writes:
            names.stored.add(name)
        if op == "IMPORT_NAME":
            names.imports.add(name)
        elif op.endswith(("_GLOBAL", "_NAME", "_GLOBALS")):
            names.globals[name] = None
        elif not writes:
            names.attributes.add(name)
        if name == "super":
            names.attributes.add(name)
        if name in _BY_NAME and (literal := _literal_name(instructions[position + 1 :])):
            names.attributes.add(literal)
        elif name in _COMPUTING:
            names.computes_names = True
        names.lists_names |= name in _LISTING
    names.lists_names |= any(instruction.opname == "MATCH_CLASS" for instruction in instructions)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            _scan(constant, names)
        else:
            parts = constant if isinstance(constant, (tuple, frozenset)) else [constant]
            names.strings.update(part for part in parts if isinstance(part, str))


@functools.lru_cache(maxsize=512)
def names_in(code: CodeType) -> Names:
    """The names in `code` and in the functions that it defines."""
    names = Names()
    _scan(code, names)
    return names
