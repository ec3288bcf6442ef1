"""Puts back the Python state that a model changed while it was being read."""

import pickle
import random
from collections.abc import Collection, Mapping
from types import CellType
from typing import Any

import numpy as np

from batchops._derivatives.guards import ABSENT


def contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return ABSENT


def is_generator(value: object) -> bool:
    """Whether this draws random numbers outside torch."""
    if str(type(value).__module__).startswith("numpy.random"):  # numpy imports it only on first use
        return isinstance(value, (np.random.RandomState, np.random.Generator))
    return isinstance(value, random.Random) and not isinstance(value, random.SystemRandom)


def _entries(container: Any) -> list[Any]:
    if isinstance(container, dict):
        return [part for item in container.items() for part in item]
    return list(container)


class Snapshot:
    def __init__(self) -> None:
        self._containers: list[tuple[Any, list[Any]]] = []
        self._namespaces: dict[int, tuple[Mapping[str, Any], dict[str, Any], type | None]] = {}
        self._cells: list[tuple[CellType, Any]] = []
        self._generators: list[tuple[Any, bytes]] = []

    def keep_container(self, container: Any) -> None:
        self._containers.append((container, _entries(container)))

    def keep_namespace(self, namespace: Mapping[str, Any], cls: type | None = None) -> None:
        if id(namespace) not in self._namespaces:
            self._namespaces[id(namespace)] = (namespace, dict(namespace), cls)

    def keep_cell(self, cell: CellType) -> None:
        self._cells.append((cell, contents(cell)))

    def keep_generator(self, generator: object) -> None:
        self._generators.append((generator, pickle.dumps(generator)))

    def rewind_generators(self) -> list[Any]:
        """Returns those that had been drawn from."""
        drawn = [(now, kept) for now, kept in self._generators if pickle.dumps(now) != kept]
        for now, kept in drawn:
            before = pickle.loads(kept)
            if isinstance(now, np.random.Generator):
                now.bit_generator.state = before.bit_generator.state
            else:
                now.__setstate__(before.__getstate__())
        return [now for now, _ in drawn]

    def restore(self, names: Collection[str] | None) -> set[str]:
        """Undoes changes and says what changed. Of namespaces, only `names` (None: all) count."""
        changed = set()
        for container, before in self._containers:
            if list(map(id, _entries(container))) != list(map(id, before)):
                changed.add(f"a {type(container).__name__}")
                container.clear()
                if isinstance(container, dict):
                    container.update(zip(before[::2], before[1::2], strict=True))
                else:
                    (container.update if isinstance(container, set) else container.extend)(before)
        for cell, value in self._cells:
            if contents(cell) is not value:
                changed.add("a closure variable")
                if value is ABSENT:
                    del cell.cell_contents
                else:
                    cell.cell_contents = value
        for namespace, kept, cls in self._namespaces.values():
            for name in {*kept, *namespace} if names is None else names:
                value = kept.get(name, ABSENT)
                if namespace.get(name, ABSENT) is not value and not name.startswith("__"):
                    changed.add(name)
                    _assign(namespace, cls, name, value)
        return changed


def _assign(namespace: Any, cls: type | None, name: str, value: object) -> None:
    if cls is not None:
        delattr(cls, name) if value is ABSENT else setattr(cls, name, value)
    elif value is ABSENT:
        del namespace[name]
    else:
        namespace[name] = value
