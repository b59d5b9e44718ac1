"""A fingerprint of the user's code, by which a resume and a comparison recognise it.

It is a hash of one function or class, and of every top-level statement of the user's that it reaches. Runs
store it, so a change to what is hashed here would make every stored run look edited.
"""

import ast
import hashlib
import importlib
import importlib.util
import inspect
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import ModuleType

from vitmask.targets import importable_address, locate

_Import = ast.Import | ast.ImportFrom
_Chain = list[str]  # a.b.c
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_LIBRARIES = (*map(sysconfig.get_path, ("stdlib", "purelib", "platlib")), f"{Path(__file__).parent}/")


def fingerprint(address: str, key: str) -> str:
    """A hash that changes with the code at `address`, its helpers and its constants, in whichever file.

    Comments, docstrings, layout, paths and unrelated code do not count. Errors name the config's `key`.
    """
    locate(address, key)
    home, _, name = importable_address(address).rpartition(".")
    if home not in sys.modules:  # a method, as in pkg.Class.from_pretrained
        home, _, name = home.rpartition(".")
    dependencies = _Dependencies(home)
    dependencies.add(sys.modules[home], name)
    return _digest("\n".join(sorted(dependencies.code)))


def file_digest(address: str, key: str) -> str | None:
    """A hash of the whole file with the code at `address`, which is the fingerprint of the oldest runs."""
    found = locate(address, key)
    module = inspect.getmodule(getattr(found, "func", found))
    with suppress(OSError, TypeError):  # compiled or built in
        return _digest(ast.unparse(ast.parse(inspect.getsource(module)))) if module else None
    return None


def is_installed(address: str, key: str) -> bool:
    """Whether the code at `address` is a library's, and not the user's own."""
    file = getattr(inspect.getmodule(locate(address, key)), "__file__", None)
    return not file or _is_library(file)


def _is_library(file: str) -> bool:
    return file.startswith(_LIBRARIES) or "site-packages" in file


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


class _Dependencies:
    """The user's top-level statements that some names depend on, and the libraries' names that those use."""

    def __init__(self, home: str) -> None:
        self.home = home  # the one module that counts even if it is installed
        self.code: set[str] = set()
        self._seen: set[tuple[str, str | None]] = set()
        self._parsed = cache(_statements_and_imports)

    def add(self, module: ModuleType, name: str | None) -> None:
        """Add the statements that define or change a module's `name`, or with None all of them."""
        file = getattr(module, "__file__", None) or ""
        is_own = file.endswith(".py") and self._is_own(module.__name__, file)
        if not is_own or (module.__name__, name) in self._seen:
            return
        self._seen.add((module.__name__, name))
        statements, imports = self._parsed(file)
        registrars = {s.name for s in statements if isinstance(s, ast.FunctionDef) and name in _changed_by(s)}
        for statement in statements:
            if name is None or name in _defined_by(statement) or _called_on_import(statement) & registrars:
                self.code.add(ast.unparse(statement))
                in_scope = imports + _imports_in(statement)
                for chain in _chains(statement):
                    if not self._follow_import(module, in_scope, chain):
                        self.add(module, chain[0])
        if name is not None:
            self._follow_import(module, imports, [name])

    def _follow_import(self, importer: ModuleType, imports: list[_Import], chain: _Chain) -> bool:
        """Add what `a.b.c` stands for if `a` is imported. Returns whether it is, and not only by a `*`."""
        is_imported = False
        for statement in imports:
            for alias in statement.names:
                if (path := _imported_path(importer, statement, alias, chain)) is None:
                    continue
                is_imported |= alias.name != "*"
                module, rest = self._own_module_in(path)
                if module is not None:
                    self.add(module, rest[0] if rest else None)
                elif alias.name != "*":
                    self.code.add(".".join(path))
        return is_imported

    def _own_module_in(self, path: _Chain) -> tuple[ModuleType | None, _Chain]:
        """The longest start of a dotted path that is a module of the user's, and what follows it."""
        found, used = None, 0
        with suppress(ImportError, ValueError):  # an optional import, or not a package
            for length in range(1, len(path) + 1):
                spec = importlib.util.find_spec(name := ".".join(path[:length]))
                if spec is None or not self._is_own(name, spec.origin):
                    break
                found, used = importlib.import_module(name), length
        return found, path[used:]

    def _is_own(self, module: str, file: str | None) -> bool:
        if module == self.home or file is None:  # a folder with no __init__.py has no file
            return True
        return file.endswith(".py") and not _is_library(file)


def _statements_and_imports(file: str) -> tuple[list[ast.stmt], list[_Import]]:
    """The top level of a file, without docstrings and the `if __name__ == ...` block."""
    tree = ast.parse(Path(file).read_bytes())
    for node in ast.walk(tree):
        if isinstance(node, (ast.Module, *_DEFINITIONS)) and ast.get_docstring(node) is not None:
            node.body = node.body[1:] or [ast.Pass()]
    body = [s for s in tree.body if not (isinstance(s, ast.If) and "__name__" in ast.unparse(s.test))]
    imports = [found for s in body if not isinstance(s, _DEFINITIONS) for found in _imports_in(s)]
    return [s for s in body if not isinstance(s, _Import)], imports


def _imports_in(statement: ast.stmt) -> list[_Import]:
    return [node for node in ast.walk(statement) if isinstance(node, _Import)]


def _imported_path(module: ModuleType, statement: _Import, alias: ast.alias, chain: _Chain) -> _Chain | None:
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
    called = getattr(node.value, "func", None) if isinstance(node, ast.Expr) else None
    if isinstance(called, ast.Attribute) or isinstance(getattr(node, "ctx", None), ast.Store):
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
    return {chain[0] for call in calls for chain in _chains(call)}


def _chains(node: ast.AST, local: frozenset[str] = frozenset()) -> Iterator[_Chain]:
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
        bound -= {name for n in own if isinstance(n, ast.Global) for name in n.names}
        inside, body = local | bound, node.body
    for child in ast.iter_child_nodes(node):
        yield from _chains(child, inside if child in body else local)
