"""Decides which attributes a model's code could read, from the names and strings in that code."""

import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from batchops._derivatives.bytecode import Names

# What calling a module reads without naming it in any code that the walk follows.
IMPLICIT = {"forward", "__call__", "_call_impl", "__getattr__", "__getattribute__", "__iter__"}
_NEW_GENERATORS = {"default_rng", "RandomState", "Random", "SystemRandom", "urandom", "secrets"}


def _could_be_spelled(name: str, pieces: set[str]) -> bool:
    """Whether code that holds these strings could build `name` by joining or splitting them."""
    name = name.lower()
    return name.strip("_").isdigit() or any(piece in name or name in piece for piece in pieces)


@dataclass
class Namespace:
    """Attributes that are followed once some code turns out to name them."""

    follow: Callable[[str], None]
    present: set[str]
    reflected: Iterable[str]  # followed if any code computes attribute names
    guard_absent: bool = False
    followed: set[str] = field(default_factory=set)


class Vocabulary:
    """The names in all the code found so far, and the namespaces that they could refer to."""

    def __init__(self) -> None:
        self.read = set(IMPLICIT)
        self.namespaces: list[Namespace] = []
        self._globals: set[str] = set()
        self._stored: set[str] = set()
        self._strings: set[str] = set()
        self._computes_names = self._lists_names = False

    @property
    def makes_generators(self) -> bool:
        return not _NEW_GENERATORS.isdisjoint(self.read | self._globals)

    def written(self) -> set[str] | None:
        """The attributes and globals that the code could assign, or None for any."""
        if self._computes_names or self._lists_names:
            return None
        return self._stored | ({"training"} if self.read & {"train", "eval"} else set())

    def add_code(self, names: Names, library: bool) -> None:
        self.read |= names.attributes
        self._stored |= names.stored
        if not library:
            self._globals.update(names.globals)
            self._strings |= names.strings
            self._computes_names |= names.computes_names
            self._lists_names |= names.lists_names

    def add_strings(self, values: Iterable[object]) -> None:
        self._strings.update(value for value in values if isinstance(value, str))

    def follow(self) -> None:
        """Follows each attribute that has come within reach since the last call."""
        names = self.read
        if self._computes_names:
            names = names | {text for text in self._strings if text.isidentifier()}
            self._lists_names |= not names.isdisjoint(("__name__", "__qualname__", "fields", "chr"))
        pieces = {text.lower() for text in self._strings if text}
        for space in self.namespaces:
            wanted = names if space.guard_absent else names & space.present
            if self._lists_names:
                wanted = wanted.union(space.reflected)
            elif self._computes_names:
                wanted = wanted.union(n for n in space.reflected if _could_be_spelled(n, pieces))
            for name in sorted(wanted - space.followed):
                space.followed.add(name)
                space.follow(sys.intern(name))
