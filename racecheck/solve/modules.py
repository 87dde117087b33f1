"""Imports what the user names: a module, a package with all its modules, or a file."""

from __future__ import annotations

import importlib.util
import os
import pkgutil
import sys
import traceback
from collections.abc import Callable, Iterator
from importlib import import_module
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType

from racecheck.errors import UsageError
from racecheck.solve.verdicts import describe_error


def load(target: str) -> Iterator[ModuleType | UsageError]:
    """The target's modules, with an error in place of each that does not import."""
    path = Path(target)
    is_path = target.endswith(".py") or os.sep in target or not target.strip(".")
    if is_path and not (target and os.path.exists(path)):
        yield UsageError(f"{target!r}: no such file")
    elif is_path:
        yield from _walk(target, lambda: _import_path(Path(os.path.abspath(path))))
    else:
        yield from _walk(target, lambda: import_module(target))


def _walk(name: str, importer: Callable[[], ModuleType]) -> Iterator[ModuleType | UsageError]:
    try:
        module = importer()
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        yield UsageError(f"{name} does not import: {_cause(error)}")
        return
    yield module
    for child in pkgutil.iter_modules(getattr(module, "__path__", ())):
        if child.name != "__main__":
            full = f"{module.__name__}.{child.name}"
            yield from _walk(full, lambda full=full: import_module(full))  # type: ignore[misc]


def _cause(error: BaseException) -> str:
    if isinstance(error, UsageError):
        return str(error)
    if isinstance(error, SystemExit):
        return 'it exits while being imported; put its script part under `if __name__ == "__main__":`'
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if frame.filename not in (__file__, importlib.__file__) and not frame.filename.startswith("<frozen")
    ]
    return describe_error(error) + (f" ({frames[-1].filename}:{frames[-1].lineno})" if frames else "")


def _import_path(path: Path) -> ModuleType:
    if path.name == "__init__.py":
        path = path.parent
    if path.is_dir() and not (path / "__init__.py").exists():
        raise UsageError("it is a folder with no __init__.py; name the files in it")
    root, parts = path.parent, [path.name.removesuffix(".py")]
    while (root / "__init__.py").exists() and root != root.parent:
        root, parts = root.parent, [root.name, *parts]
    sys.path.insert(0, str(root))
    if path.is_dir() or len(parts) > 1:
        module = import_module(".".join(parts))
        if not _is_from(module, path / "__init__.py" if path.is_dir() else path):
            raise UsageError(f"the name {module.__name__} already belongs to {module!r}")
        return module
    # A lone file may be called `queue.py`, or share its name with another target.
    name = parts[0].replace(".", "_")
    while name in sys.modules or name in sys.stdlib_module_names:
        if name in sys.modules and _is_from(sys.modules[name], path):
            return sys.modules[name]
        name += "_"
    spec = importlib.util.spec_from_loader(name, SourceFileLoader(name, str(path)))
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _is_from(module: ModuleType, path: Path) -> bool:
    file = getattr(module, "__file__", None)
    return file is not None and os.path.realpath(file) == os.path.realpath(path)
