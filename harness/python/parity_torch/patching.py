"""Changes other people's modules, as soon as they are imported and no sooner."""

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Function = Callable[..., Any]
OnImport = Callable[[ModuleType], None]


class _Finder:
    """Finds nothing itself. It lends its loader to the modules that are waited for."""

    def __init__(self) -> None:
        self.waiting: dict[str, list[OnImport]] = {}

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self.waiting:
            return None
        for finder in sys.meta_path:
            spec = None if finder is self else finder.find_spec(name, path, target)
            if spec is not None:
                spec.loader = spec.loader and _Loader(spec, spec.loader)
                return spec
        return None


class _Loader(Loader):
    def __init__(self, spec: ModuleSpec, loader: Loader) -> None:
        self._spec = spec
        self._loader = loader

    def __getattr__(self, name: str) -> object:
        return getattr(self._loader, name)

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return self._loader.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        for callback in _FINDER.waiting.pop(self._spec.name, []):
            callback(module)


_FINDER = _Finder()


def when_imported(name: str, callback: OnImport) -> None:
    if name in sys.modules:
        callback(sys.modules[name])
        return
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
    _FINDER.waiting.setdefault(name, []).append(callback)


def wrap(owner: object, name: str, wrapper: Function) -> None:
    """Sends calls of `owner.name` to `wrapper`, with the original as its first argument."""
    original = getattr(owner, name, None)
    if original is None:
        return

    @functools.wraps(original)
    def patched(*args: object, **kwargs: object) -> object:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, patched)


class Patches:
    """As `wrap`, for some time only."""

    def __init__(self, *patches: tuple[object, str, Function]) -> None:
        self._patches = patches
        self._undo: list[Callable[[], None]] = []

    def switch(self, is_on: bool) -> None:
        if is_on and not self._undo:
            for owner, name, wrapper in self._patches:
                if name in vars(owner):
                    self._undo.append(functools.partial(setattr, owner, name, vars(owner)[name]))
                elif hasattr(owner, name):
                    self._undo.append(functools.partial(delattr, owner, name))
                wrap(owner, name, wrapper)
        while self._undo and not is_on:
            self._undo.pop()()

    @contextmanager
    def switched(self, is_on: bool) -> Iterator[None]:
        was_on = bool(self._undo)
        self.switch(is_on)
        try:
            yield
        finally:
            self.switch(was_on)
