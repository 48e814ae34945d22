"""Putting a wrapper round another library's function, inside a watched process."""

import functools
import importlib.machinery
import sys
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

Function = Callable[..., Any]

# Python imports through these, and the overlay reaches the real disk through them.
UNTOUCHED = ("posix", "_io")
_replaced: dict[int, tuple[Any, Any]] = {}


def wrap(owner: Any, name: str) -> Callable[[Function], Function]:
    """Calls of owner.name go to the decorated function, which gets the original first."""

    def install(wrapper: Function) -> Function:
        original = getattr(owner, name)

        @functools.wraps(original, updated=())
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        setattr(owner, name, wrapped)
        if isinstance(owner, ModuleType):
            _replaced[id(original)] = original, wrapped
        return wrapper

    return install


def update_aliases() -> None:
    """Modules that ran `from os import remove` before we came still hold the original."""
    for title, module in list(sys.modules.items()):
        if not isinstance(module, ModuleType) or title in UNTOUCHED:
            continue
        for name, value in list(vars(module).items()):
            if id(value) in _replaced:
                vars(module)[name] = _outermost(value)
            elif title.startswith(("pathlib", "glob", "tempfile")) and isinstance(value, type):
                _update_class(value)


def _outermost(function: Any) -> Any:
    """A function may have been wrapped twice."""
    while id(function) in _replaced:
        function = _replaced[id(function)][1]
    return function


def _update_class(owner: type) -> None:
    """Python's own classes keep functions of `os` as attributes, and as default arguments."""
    for name, value in list(vars(owner).items()):
        function = value.__func__ if isinstance(value, staticmethod) else value
        if id(function) in _replaced:
            setattr(owner, name, staticmethod(_outermost(function)))
        elif isinstance(function, FunctionType) and function.__defaults__:
            function.__defaults__ = tuple(map(_outermost, function.__defaults__))


def when_imported(title: str, patch: Callable[[Any], None]) -> None:
    """Patch an optional library, if the script turns out to use it."""
    if title in sys.modules:
        patch(sys.modules[title])
        return

    class Finder:
        def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
            spec = importlib.machinery.PathFinder.find_spec(name, path) if name == title else None
            if spec and spec.loader:

                @wrap(spec.loader, "exec_module")
                def then_patch(original: Function, module: ModuleType) -> None:
                    sys.meta_path.remove(self)
                    original(module)
                    patch(sys.modules[title])

            return spec

    sys.meta_path.insert(0, Finder())
