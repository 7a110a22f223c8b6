"""Finds out where a module is and what it defines without importing it, since importing runs its code."""

import ast
import contextlib
import functools
import importlib
import importlib.util
import os
import re
import sys
from collections.abc import Collection, Iterator
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any, Literal

Home = Literal["standard", "installed", "own", "missing"]

_STANDARD_LIBRARY = Path(os.__file__).parent
_OUR_STACK = re.compile(r"(rlpipe|gymnasium|pettingzoo)(\.[a-z]\w*)*", re.ASCII)  # safe to import
_MOST_STEPS = 16  # the most imports and base classes that `is_subclass` follows in a chain


def home_of(module: str) -> Home:
    """Classify a module by its location, since a user's module may shadow a library's module of the same name."""
    top = module.partition(".")[0]
    if top in ("__main__", "rlpipe"):
        return "own" if top == "__main__" else "installed"
    if (spec := _find(top)) is None:
        return "missing"
    places = places_of(top)
    if any(part.endswith("-packages") for place in places for part in place.parts):
        return "installed"
    is_standard = spec.origin in ("built-in", "frozen") or any(_STANDARD_LIBRARY in place.parents for place in places)
    return "standard" if is_standard else "own"


def places_of(module: str) -> list[Path]:
    """Return the file or the folders of the module's top-level package."""
    spec = _find(module.partition(".")[0])
    if spec is None:
        return []
    return [
        Path(place).absolute() for place in spec.submodule_search_locations or [str(spec.origin)] * spec.has_location
    ]


def defining_module(code: Any) -> str:
    """Return the name of the module that defines a function or a class.

    A class that was made by calling `type` may report `abc` as its module. So if a class reports a module of the
    standard library, its base classes are examined too.
    """
    while isinstance(code, functools.partial):
        code = code.func
    owners = code.__mro__ if isinstance(code, type) else [code]
    modules = [str(getattr(owner, "__module__", None) or type(owner).__module__) for owner in owners]
    return next((module for module in modules if home_of(module) != "standard"), modules[0])


def is_subclass(name: str, bases: Collection[str], steps: int = _MOST_STEPS) -> bool:
    """Whether a dotted name refers to a subclass of one of `bases`.

    If the module is not loaded yet and is not known to be safe, its source is parsed instead of imported.
    """
    module, _, attribute = name.rpartition(".")
    if not (steps and bases) or "__main__" in module.split("."):
        return False
    if _OUR_STACK.fullmatch(module) or module in sys.modules:
        found, kinds = _loaded(name), tuple(filter(None, map(_loaded, bases)))
        return isinstance(found, type) and issubclass(found, kinds)
    return any(is_subclass(each, bases, steps - 1) for each in _leads(module, attribute))


def registers_environments(module: str) -> bool:
    """Whether the module's source looks as if it registers Gymnasium or PettingZoo environments."""
    source = "" if "__main__" in module.split(".") else _source(module)
    return "regist" in source and bool(re.search(r"\b(gym|gymnasium|pettingzoo|envs)\b", source))


def _loaded(name: str) -> Any:
    module, _, attribute = name.rpartition(".")
    if not _OUR_STACK.fullmatch(module):
        return vars(sys.modules[module]).get(attribute)  # getattr could trigger a lazy import
    try:
        return getattr(importlib.import_module(module), attribute)
    except Exception:  # the name does not exist, or needs an extra that is not installed
        return None


def _leads(module: str, name: str) -> Iterator[str]:
    """Yield the dotted names to follow from `name`: its base classes if the module defines it, or else its import."""
    try:
        body = ast.parse(_source(module)).body
    except (SyntaxError, ValueError):
        return
    package = spec.parent if (spec := _find(module)) else ""
    imported: dict[str, str] = {}
    starred, bases = [], None
    for node in (inner for statement in body for inner in _top_level(statement)):
        if isinstance(node, ast.Import):
            imported |= {alias.asname: alias.name for alias in node.names if alias.asname}
            imported |= {(top := alias.name.partition(".")[0]): top for alias in node.names if not alias.asname}
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            with contextlib.suppress(ImportError):
                source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                imported |= {alias.asname or alias.name: f"{source}.{alias.name}" for alias in node.names}
                starred += [source] * (node.names[0].name == "*")
        elif isinstance(node, ast.ClassDef) and node.name == name:
            bases = [ast.unparse(base.value if isinstance(base, ast.Subscript) else base) for base in node.bases]
        elif isinstance(node, ast.FunctionDef) and node.name == name:
            return
    if bases is None:
        yield from [imported[name]] if name in imported else [f"{source}.{name}" for source in starred]
    for first, dot, rest in (base.partition(".") for base in bases or ()):
        yield imported.get(first, f"{module}.{first}") + dot + rest


def _top_level(node: ast.AST) -> Iterator[ast.AST]:
    yield node
    if isinstance(node, ast.If | ast.Try):
        for child in (*node.body, *node.orelse):
            yield from _top_level(child)


def _source(module: str) -> str:
    spec = _find(module)
    with contextlib.suppress(OSError, ValueError, SyntaxError):
        if spec and spec.origin and spec.origin.endswith(".py"):
            return importlib.util.decode_source(Path(spec.origin).read_bytes())
    return ""


def _find(module: str) -> ModuleSpec | None:
    """Find a module's spec without importing its parent packages, as `importlib.util.find_spec` would."""
    above, _, name = module.rpartition(".")
    if above:
        folders = (parent := _find(above)) and parent.submodule_search_locations
        # Search by the last part of the name, so that the parent package does not have to be imported.
        spec = PathFinder.find_spec(name, list(folders)) if folders else None
        if spec:
            spec.name = module
        return spec
    try:
        return importlib.util.find_spec(name) if name else None
    except ValueError:  # the module is in sys.modules without a spec, so it was not imported normally
        return ModuleSpec(name, None)
