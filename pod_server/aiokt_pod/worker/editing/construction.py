"""The code and constants that went into making objects, read from the source.

It goes by names, and so takes in too much rather than too little: `x.load()` counts as a call of every
`load` of the classes that it has met.
"""

import ast
import builtins
import contextlib
import enum
import functools
import importlib.util
import inspect
import re
import sys
from collections.abc import Container, Iterable, Iterator
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from aiokt_pod.worker.editing import project

_MAKERS = ("__new__", "__init__", "__post_init__", "model_post_init", "__enter__", "__aenter__")
# Syntax and builtins call the other special methods, without naming them.
_NOT_IMPLIED = (
    "__call__",
    "__repr__",
    "__exit__",
    "__aexit__",
    "__del__",
    "__annotate__",
    "__annotate_func__",
)
_ONLY_STORE = ("partial", "append", "add", "setdefault")  # these do not call what they are given
_Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


class Construction:
    """`parts` is equal for two versions of a project if both would make these objects alike.

    The version that `classes` belong to must be the one in `sys.modules`.
    """

    def __init__(
        self, classes: Iterable[type], methods: Iterable[str], modules: Iterable[ModuleType]
    ) -> None:
        self._modules = list(modules)
        self.parts: dict[str, object] = {}
        self.words: set[str] = set()  # in its strings, and so perhaps in the names of files that it reads
        self._classes: set[type] = set()
        self._called, self._read = {*_MAKERS, *methods}, set(methods)
        self._written: set[str] = set()
        self._seen: set[object] = set()
        self._trees: dict[str, list[ast.AST]] = {}
        for cls in classes:
            self._take_class(cls)
        met: list[set[Any]] = [self._classes, self._called, self._read, self._written, self._seen]
        size = None
        while size != (size := sum(map(len, met))):
            for cls in list(self._classes):
                self._take_members(cls)

    def _take_class(self, cls: type) -> None:
        for base in filter(project.defines, cls.__mro__):
            if base not in self._classes:
                self._classes.add(base)
                bases = [each.__qualname__ for each in base.__mro__]
                shape = bases, project.outline(vars(base).get("__slots__")), self._fields(base)
                self.parts[f"the bases or fields of {base.__module__}.{base.__qualname__}"] = shape
                if issubclass(base, enum.Enum):
                    values = {name: project.outline(each._value_) for name, each in base.__members__.items()}
                    self.parts[f"the members of {base.__module__}.{base.__qualname__}"] = values

    def _fields(self, cls: type) -> list[str]:
        """Of a class such as a dataclass, whose constructor is made from them."""
        if not any(
            hasattr(cls, mark) for mark in ("__match_args__", "__pydantic_fields__", "__attrs_attrs__")
        ):
            return []
        names = vars(sys.modules[cls.__module__])
        nodes = (node for node in self._nodes(names["__file__"]) if isinstance(node, ast.ClassDef))
        bodies = (node.body for node in nodes if node.name == cls.__name__)
        fields = [field for body in bodies for field in body if isinstance(field, ast.AnnAssign)]
        for field in fields:
            if field.value is not None:
                self._take_uses(field.value, names)
        return [ast.dump(field) for field in fields]

    def _take_members(self, cls: type) -> None:
        for name, member in list(vars(cls).items()):
            if isinstance(member, property | functools.cached_property):
                if name in self._read:
                    self._take_function(member.fget if isinstance(member, property) else member.func)
                if name in self._written and isinstance(member, property):
                    self._take_function(member.fset)
            elif hasattr(type(member), "__get__"):
                if name in self._called or (name.endswith("__") and name not in _NOT_IMPLIED):
                    self._take_function(member)
            elif name in self._read:
                self._take_value(sys.modules[cls.__module__], f"{cls.__qualname__}.{name}", member, True)

    def _take_function(self, function: Any) -> None:
        if type(function) is FunctionType and function not in self._seen:
            self._seen.add(function)
            code = function.__code__
            if project.is_own(code.co_filename):
                found = [node for node in self._nodes(code.co_filename) if _begins(node, code.co_firstlineno)]
                name = f"{function.__globals__['__name__']}.{code.co_qualname}"
                self.parts[name] = sorted(map(_without_docstring, found))
                for node in found:
                    self._take_uses(node, function.__globals__)
            for cell in function.__closure__ or ():  # a decorator holds what it wraps
                with contextlib.suppress(ValueError):
                    if type(cell.cell_contents) is FunctionType:
                        self._take_function(cell.cell_contents)
        if isinstance(function, staticmethod | classmethod):
            self._take_function(function.__func__)
        elif wrapped := inspect.getattr_static(function, "__wrapped__", None):
            self._take_function(wrapped)

    def _take_uses(self, tree: ast.AST, namespace: dict[str, Any]) -> None:
        nodes = list(ast.walk(tree))
        stored = set(map(id, _only_stored(nodes)))
        module = sys.modules.get(namespace["__name__"])
        imported = dict(_imported_in(nodes, namespace.get("__package__")))

        def resolve(node: ast.AST) -> tuple[Any, str]:
            if isinstance(node, ast.Name):
                return imported.get(node.id, (module, node.id))
            if isinstance(node, ast.Attribute):
                holder, name = resolve(node.value)
                if type(inner := vars(holder).get(name) if holder else None) is ModuleType:
                    return inner, node.attr
            return None, ""

        prose = {id(node.value) for node in nodes if isinstance(node, ast.Expr)}
        for node in nodes:
            if isinstance(node, ast.Constant) and isinstance(node.value, str) and id(node) not in prose:
                self.words |= words_of(node.value)
            elif isinstance(node, ast.Call) and id(node) not in stored:
                if self._may_be_an_object(node.func, namespace, imported):
                    self._called |= {"__call__", "forward"}
            elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                self._written.add(node.attr)
            elif isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Load):
                holder, name = resolve(node)
                if holder and name in vars(holder) and project.is_own(vars(holder).get("__file__")):
                    self._take_value(holder, name, vars(holder)[name], id(node) not in stored)
                elif isinstance(node, ast.Attribute):
                    self._read.add(node.attr)
                    if id(node) not in stored:
                        self._called.add(node.attr)

    def _may_be_an_object(self, called: ast.expr, *names: Container[str]) -> bool:
        """As in `self.network(example)`, to warm it up."""
        if isinstance(called, ast.Name):
            return not any(called.id in each for each in (*names, vars(builtins)))
        is_own = isinstance(called, ast.Attribute) and getattr(called.value, "id", None) == "self"
        return is_own and not any(hasattr(cls, getattr(called, "attr", "")) for cls in self._classes)

    def _take_value(self, module: ModuleType, path: str, value: Any, is_run: bool) -> None:
        if issubclass(type(value), type | ModuleType) or inspect.isroutine(value):
            self.parts[f"the name {path} in {module.__name__}"] = (
                getattr(value, "__module__", None),
                getattr(value, "__name__", None),
            )
        if issubclass(type(value), type):
            self._take_class(value)
        elif variable := project.as_imported(module).get(path):
            self.parts[f"{module.__name__}.{path}"] = variable.outline
            self.words |= words_of(" ".join(_texts(variable.outline)))
            self._take_class(type(value))
            if not project.is_scalar(value):
                self._take_assignments(value)
            for item in list(value.values()) if type(value) is dict else ():  # a registry of what to build
                self._take_class(item) if issubclass(type(item), type) else self._take_function(item)
        elif is_run and not issubclass(type(value), ModuleType | enum.Enum):
            self._take_function(value)
            if not _is_defined_as(value, path):  # as in `scale = scaler(2)`
                self._take_assignments(value)

    def _take_assignments(self, value: object) -> None:
        """In every module that has it, since one of them made it."""
        if id(value) in self._seen:
            return
        self._seen.add(id(value))
        for module in self._modules:
            for path, other in project.bindings(module).items():
                if other is value and (nodes := project.assignments(module, path)):
                    self.parts[f"what makes {module.__name__}.{path}"] = list(map(ast.dump, nodes))
                    for node in nodes:
                        self._take_uses(node, vars(module))

    def _nodes(self, file: str) -> list[ast.AST]:
        if file not in self._trees:
            nodes = ast.walk(ast.parse(Path(file).read_bytes()))
            self._trees[file] = [node for node in nodes if isinstance(node, _Definition | ast.ClassDef)]
        return self._trees[file]


def words_of(text: str) -> set[str]:
    return set(re.findall(r"[\w-]+", text))


def _is_defined_as(value: object, path: str) -> bool:
    return type(value) is FunctionType and value.__code__.co_qualname == path


def _texts(outline: object) -> Iterator[str]:
    if isinstance(outline, str):
        yield outline
    elif isinstance(outline, list | tuple):
        for part in outline:
            yield from _texts(part)


def _begins(node: ast.AST, line: int) -> bool:
    return isinstance(node, _Definition) and [*getattr(node, "decorator_list", ()), node][0].lineno == line


def _without_docstring(node: Any) -> str:
    if not isinstance(node, ast.Lambda) and len(node.body) > 1 and ast.get_docstring(node) is not None:
        return "".join(map(ast.dump, [*node.decorator_list, node.args, *node.body[1:]]))
    body = node.body if isinstance(node.body, list) else [node.body]
    return "".join(map(ast.dump, [*getattr(node, "decorator_list", ()), node.args, *body]))


def _only_stored(nodes: list[ast.AST]) -> Iterator[ast.AST]:
    """The parts of what is put in an attribute for later, as in `self.callbacks = [self.notify]`."""
    called = {getattr(node.func, "attr", None) for node in nodes if isinstance(node, ast.Call)}
    called |= {
        getattr(node.iter, "attr", None) for node in nodes if isinstance(node, ast.For | ast.comprehension)
    }
    for node in nodes:
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value is not None:
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            places = [place for target in targets for place in getattr(target, "elts", [target])]
            places = [place.value if isinstance(place, ast.Subscript) else place for place in places]
            if all(isinstance(place, ast.Attribute) and place.attr not in called for place in places):
                yield from _stored_in(node.value)
        elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            yield from _stored_in(node.value)


def _stored_in(node: ast.AST) -> Iterator[ast.AST]:
    if isinstance(node, ast.Lambda):
        yield from ast.walk(node.body)
    elif isinstance(node, ast.Name | ast.Attribute):
        yield node
    elif isinstance(node, ast.Call):
        if getattr(node.func, "attr", getattr(node.func, "id", None)) in _ONLY_STORE:
            for argument in node.args:
                yield from _stored_in(argument)
    elif isinstance(node, ast.List | ast.Tuple | ast.Set | ast.Dict):
        for part in ast.iter_child_nodes(node):
            yield from _stored_in(part)


def _imported_in(nodes: list[ast.AST], package: str | None) -> Iterator[tuple[str, tuple[Any, str]]]:
    """For each name that an import in a function binds: a module, and what that calls it."""
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and (package or not node.level):
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                yield alias.asname or alias.name, (sys.modules.get(source), alias.name)
        elif isinstance(node, ast.Import):
            for alias in node.names:
                name, holder = alias.name if alias.asname else alias.name.partition(".")[0], ModuleType("")
                vars(holder)[name] = sys.modules.get(name)
                yield alias.asname or name, (holder, name)
