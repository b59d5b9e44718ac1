"""A fingerprint of the user's code: one function or class, and all of their own that it reaches."""

import ast
import hashlib
import importlib
import importlib.util
import inspect
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from types import ModuleType

from vitmask.targets import importable_address, locate

_LIBRARIES = (*map(sysconfig.get_path, ("stdlib", "purelib", "platlib")), f"{Path(__file__).parent}/")
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def fingerprint(address: str, key: str) -> str:
    """A hash that changes with that code, its helpers and its constants, in whichever file they are.

    Comments, docstrings, layout, paths and unrelated code do not count. Errors name `key`.
    """
    locate(address, key)
    home, _, name = importable_address(address).rpartition(".")
    if home not in sys.modules:  # a method, as in pkg.Class.from_pretrained
        home, _, name = home.rpartition(".")
    reach = _Reach(home)
    reach.name(sys.modules[home], name)
    return _digest("\n".join(sorted(reach.code)))


def is_installed(address: str, key: str) -> bool:
    """Whether the code at `address` is a library's, and not the user's own."""
    return _is_library(getattr(inspect.getmodule(locate(address, key)), "__file__", None) or _LIBRARIES[0])


def _is_library(file: str) -> bool:
    return file.startswith(_LIBRARIES) or "site-packages" in file


def file_digest(address: str, key: str) -> str | None:
    """A hash of the whole file that defines it, which is what runs of vitmask 0.1 are recognised by."""
    found = locate(address, key)
    module = inspect.getmodule(getattr(found, "func", found))
    with suppress(OSError, TypeError):  # compiled or built in
        return _digest(ast.unparse(ast.parse(inspect.getsource(module)))) if module else None
    return None


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


class _Reach:
    """Collects the top-level statements that a name depends on."""

    def __init__(self, home: str) -> None:
        self.home = home  # the one module that counts even if it is installed
        self.code: set[str] = set()
        self._seen: set[tuple[str, str | None]] = set()
        self._files: dict[str, _File] = {}

    def name(self, module: ModuleType, name: str | None) -> None:
        """None stands for all of the module."""
        if (module.__name__, name) in self._seen or not self._is_own(module):
            return
        self._seen.add((module.__name__, name))
        file = self._files.setdefault(module.__name__, _File(module))
        registrars = {
            s.name for s in file.statements if isinstance(s, ast.FunctionDef) and name in _changed_by(s)
        }
        for statement in file.statements:
            if name is None or name in _defined_by(statement) or _called_on_import(statement) & registrars:
                self._statement(file, statement)
        if name is not None:
            self._chain(file, file.imports, [name])

    def _statement(self, file: "_File", statement: ast.stmt) -> None:
        self.code.add(ast.unparse(statement))
        imports = [*file.imports, *_imports_in(statement)]
        for chain in _chains(statement, frozenset()):
            if not self._chain(file, imports, chain):
                self.name(file.module, chain[0])

    def _chain(self, file: "_File", imports: list[ast.Import | ast.ImportFrom], chain: list[str]) -> bool:
        """Follow `a.b.c` if `a` is imported, and say whether it is."""
        is_imported = False
        for statement in imports:
            for alias in statement.names:
                if (path := _imported_path(file.module, statement, alias, chain)) is None:
                    continue
                is_imported |= alias.name != "*"
                module, rest = self._own_module_in(path)
                if module is not None:
                    self.name(module, rest[0] if rest else None)
                elif alias.name != "*":
                    self.code.add(".".join(path))
        return is_imported

    def _own_module_in(self, path: list[str]) -> tuple[ModuleType | None, list[str]]:
        """The longest start of a dotted path that is a module of the user's, and what follows it."""
        found, used = None, 0
        for length in range(1, len(path) + 1):
            try:
                spec = importlib.util.find_spec(name := ".".join(path[:length]))
                if spec is None or not self._is_own_path(name, spec.origin):
                    break
                found, used = importlib.import_module(name), length
            except (ImportError, ValueError):  # an optional import, or not a package
                break
        return found, path[used:]

    def _is_own(self, module: ModuleType) -> bool:
        file = getattr(module, "__file__", None) or ""
        return file.endswith(".py") and self._is_own_path(module.__name__, file)

    def _is_own_path(self, name: str, file: str | None) -> bool:
        if name == self.home or file is None:  # a folder with no __init__.py has no file
            return True
        return file.endswith(".py") and not _is_library(file)


class _File:
    def __init__(self, module: ModuleType) -> None:
        self.module = module

    @cached_property
    def _body(self) -> list[ast.stmt]:
        tree = ast.parse(Path(str(self.module.__file__)).read_bytes())
        for node in ast.walk(tree):
            if isinstance(node, (ast.Module, *_DEFINITIONS)) and ast.get_docstring(node) is not None:
                node.body = node.body[1:] or [ast.Pass()]
        return [s for s in tree.body if not (isinstance(s, ast.If) and "__name__" in ast.unparse(s.test))]

    @cached_property
    def statements(self) -> list[ast.stmt]:
        return [s for s in self._body if not isinstance(s, ast.Import | ast.ImportFrom)]

    @cached_property
    def imports(self) -> list[ast.Import | ast.ImportFrom]:
        return [found for s in self._body if not isinstance(s, _DEFINITIONS) for found in _imports_in(s)]


def _imports_in(statement: ast.stmt) -> list[ast.Import | ast.ImportFrom]:
    return [node for node in ast.walk(statement) if isinstance(node, ast.Import | ast.ImportFrom)]


def _imported_path(
    module: ModuleType, statement: ast.Import | ast.ImportFrom, alias: ast.alias, chain: list[str]
) -> list[str] | None:
    """The full dotted path of `chain`, if this import is where its first name comes from."""
    if isinstance(statement, ast.Import):
        if alias.asname:
            return [*alias.name.split("."), *chain[1:]] if alias.asname == chain[0] else None
        return chain if alias.name.partition(".")[0] == chain[0] else None
    if alias.name != "*" and (alias.asname or alias.name) != chain[0]:
        return None
    if statement.level and not module.__package__:
        return None
    source = importlib.util.resolve_name("." * statement.level + (statement.module or ""), module.__package__)
    return [*source.split("."), chain[0] if alias.name == "*" else alias.name, *chain[1:]]


def _defined_by(node: ast.AST) -> set[str]:
    """The names that a top-level statement binds, or changes as `TABLE[key] = ...` and `LIST.append()` do."""
    if isinstance(node, _DEFINITIONS):
        return {node.name}
    is_method_call = isinstance(node, ast.Expr) and isinstance(
        getattr(node.value, "func", None), ast.Attribute
    )
    if is_method_call or isinstance(getattr(node, "ctx", None), ast.Store):
        root = node
        while isinstance(root, ast.Expr | ast.Call | ast.Attribute | ast.Subscript):
            root = root.func if isinstance(root, ast.Call) else root.value
        if isinstance(root, ast.Name):
            return {root.id}
    return {name for child in ast.iter_child_nodes(node) for name in _defined_by(child)}


def _changed_by(function: ast.FunctionDef) -> set[str]:
    """The names outside it that a function may change, as a decorator that fills a registry does."""
    names: set[str] = set()
    for node in ast.walk(function):
        if isinstance(node, ast.Global):
            names.update(node.names)
        elif isinstance(node, ast.Expr | ast.Subscript | ast.Attribute):
            names |= _defined_by(node)
    return names


def _called_on_import(statement: ast.stmt) -> set[str]:
    """The functions that a top-level statement is a call of, or is decorated with."""
    calls = [statement.value] if isinstance(statement, ast.Expr) else getattr(statement, "decorator_list", [])
    return {chain[0] for call in calls for chain in _chains(call, frozenset())}


def _chains(node: ast.AST, local: frozenset[str]) -> Iterator[list[str]]:
    """Each `a.b.c` that is read, unless `a` is a local variable."""
    attributes: list[str] = []
    while isinstance(node, ast.Attribute):
        attributes.insert(0, node.attr)
        node = node.value
    if isinstance(node, ast.Name):
        if node.id not in local and isinstance(node.ctx, ast.Load):
            yield [node.id, *attributes]
        return
    inside, body = local, []
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        own = list(ast.walk(node))
        bound = {n.id for n in own if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
        bound |= {argument.arg for argument in ast.walk(node.args) if isinstance(argument, ast.arg)}
        inside, body = (
            local | bound - {name for n in own if isinstance(n, ast.Global) for name in n.names},
            node.body,
        )
    for child in ast.iter_child_nodes(node):
        yield from _chains(child, inside if child in body else local)
