"""Finds the variables that threads can share: globals and closure cells that may be rebound."""

from __future__ import annotations

import ast
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from racecheck.instrument.nodes import LEAVES, NODE_TYPES, children, explains_failed_assert

Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef


@dataclass(frozen=True)
class Variable:
    name: str
    is_global: bool


def mangle(name: str, class_name: str) -> str:
    owner = class_name.lstrip("_")
    return f"_{owner}{name}" if owner and name.startswith("__") and not name.endswith("__") else name


def parameters(function: Function) -> list[ast.arg]:
    args = function.args
    return [
        *args.posonlyargs,
        *args.args,
        *filter(None, [args.vararg]),
        *args.kwonlyargs,
        *filter(None, [args.kwarg]),
    ]


@dataclass(eq=False)
class Scope:
    kind: Literal["module", "class", "function", "comprehension"]
    parent: Scope | None = None
    class_name: str = ""
    bindings: Counter[str] = field(default_factory=Counter)
    assigned: dict[str, int] = field(default_factory=dict)  # when, in visiting order
    captured: dict[str, int] = field(default_factory=dict)
    globals: set[str] = field(default_factory=set)
    nonlocals: set[str] = field(default_factory=set)
    loops: int = 0

    def owner_of(self, name: str) -> Scope:
        scope = self
        while scope.parent:
            if scope is self or scope.kind != "class":
                if name in scope.globals:
                    break
                if name in scope.bindings and name not in scope.nonlocals:
                    return scope
            scope = scope.parent
        while scope.parent:
            scope = scope.parent
        return scope

    def function(self) -> Scope:
        scope = self
        while scope.kind == "comprehension" and scope.parent:
            scope = scope.parent
        return scope

    def shares(self, name: str) -> bool:
        if self.kind == "module":
            return name in self.assigned
        if self.kind != "function" or name not in self.captured:
            return False
        return self.bindings[name] > 1 or self.assigned.get(name, -1) > self.captured[name]


@dataclass
class Variables:
    """`shared` is keyed by the node that uses or binds a name. `definitions` are never-rebound defs."""

    shared: dict[ast.AST, Variable]
    definitions: dict[ast.AST, Definition]
    in_class_bodies: set[ast.AST]

    def are_private(self, nodes: list[ast.expr]) -> bool:
        """Whether each is a constant, or a name that no other thread can rebind."""
        return LEAVES.issuperset(map(type, nodes)) and self.shared.keys().isdisjoint(nodes)


class _Collector:
    def __init__(self) -> None:
        self.scope = Scope("module")
        self.uses: list[tuple[ast.AST, str, Scope, bool]] = []
        self.defined: dict[tuple[Scope, str], Definition] = {}

    def bind(self, node: ast.AST, name: str, scope: Scope, assigns: bool = False) -> str:
        name = mangle(name, scope.class_name)
        scope.bindings[name] += 2 if scope.loops else 1
        if assigns:
            scope.assigned[name] = len(self.uses)
        self.uses.append((node, name, self.scope, True))
        return name

    def enter(
        self, kind: Literal["class", "function", "comprehension"], class_name: str | None = None
    ) -> None:
        self.scope = Scope(kind, self.scope, self.scope.class_name if class_name is None else class_name)

    def visit(self, node: ast.AST) -> None:
        VISITORS[type(node)](self, node)

    def generic_visit(self, node: ast.AST) -> None:
        for each in children(node):
            VISITORS[type(each)](self, each)

    def visit_all(self, *nodes: ast.AST | None) -> None:
        for node in nodes:
            if node:
                VISITORS[type(node)](self, node)

    def visit_Constant(self, node: ast.Constant) -> None:
        pass

    def visit_Name(self, node: ast.Name) -> None:
        if node.id.startswith("@"):  # pytest's temporaries
            return
        if isinstance(node.ctx, ast.Load):
            self.uses.append((node, mangle(node.id, self.scope.class_name), self.scope, False))
        else:
            self.bind(node, node.id, self.scope, assigns=True)

    def visit_If(self, node: ast.If) -> None:
        self.visit_all(node.test, *([] if explains_failed_assert(node) else node.body), *node.orelse)

    def visit_NamedExpr(self, node: ast.NamedExpr) -> None:
        self.visit(node.value)
        self.bind(node.target, node.target.id, self.scope.function(), assigns=True)

    def visit_Assign(self, node: ast.Assign) -> None:
        self.visit_all(node.value, *node.targets)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> None:
        self.visit_all(node.value, node.target)

    def visit_Global(self, node: ast.Global) -> None:
        self.scope.globals.update(mangle(name, self.scope.class_name) for name in node.names)

    def visit_Nonlocal(self, node: ast.Nonlocal) -> None:
        self.scope.nonlocals.update(mangle(name, self.scope.class_name) for name in node.names)

    def visit_alias(self, node: ast.alias) -> None:
        self.bind(node, node.asname or node.name.partition(".")[0], self.scope)

    def visit_capture(self, node: ast.ExceptHandler | ast.MatchAs | ast.MatchStar | ast.MatchMapping) -> None:
        if name := node.rest if isinstance(node, ast.MatchMapping) else node.name:
            self.bind(node, name, self.scope)
        self.generic_visit(node)

    visit_ExceptHandler = visit_MatchAs = visit_MatchStar = visit_MatchMapping = visit_capture

    def visit_loop(self, node: ast.For | ast.AsyncFor | ast.While) -> None:
        self.scope.loops += 1
        self.generic_visit(node)
        self.scope.loops -= 1

    visit_For = visit_AsyncFor = visit_While = visit_loop

    def visit_definition(self, node: Definition | ast.Lambda) -> None:
        outer = self.scope
        if not isinstance(node, ast.Lambda):
            self.visit_all(*node.decorator_list)
            self.defined[outer, self.bind(node, node.name, outer)] = node
        if not isinstance(node, ast.ClassDef):
            self.visit_all(*node.args.defaults, *node.args.kw_defaults)
        class_name = node.name if isinstance(node, ast.ClassDef) else outer.class_name
        if type_parameters := getattr(node, "type_params", None):
            self.enter("comprehension")  # which, like it, shares nothing
            for each in type_parameters:
                self.scope.bindings.update({each.name, mangle(each.name, class_name)})
        if isinstance(node, ast.ClassDef):
            if not type_parameters:  # or else they see the enclosing class's names in a way of their own
                self.visit_all(*node.bases, *node.keywords)
            self.enter("class", class_name)
        else:
            self.enter("function")
            self.scope.bindings.update(mangle(each.arg, class_name) for each in parameters(node))
        self.visit_all(*(node.body if isinstance(node.body, list) else [node.body]))
        self.scope = outer

    visit_FunctionDef = visit_AsyncFunctionDef = visit_ClassDef = visit_Lambda = visit_definition

    def visit_TypeAlias(self, node: ast.AST) -> None:
        self.visit(vars(node)["name"])

    def visit_comprehension_scope(self, node: Comprehension) -> None:
        outer, (first, *others) = self.scope, node.generators
        self.visit(first.iter)
        self.enter("comprehension")
        results = (node.key, node.value) if isinstance(node, ast.DictComp) else (node.elt,)
        self.visit_all(first.target, *first.ifs, *others, *results)
        self.scope = outer

    visit_ListComp = visit_SetComp = visit_DictComp = visit_GeneratorExp = visit_comprehension_scope


VISITORS: dict[type[ast.AST], Callable[[_Collector, Any], None]] = {
    kind: getattr(_Collector, f"visit_{kind.__name__}", _Collector.generic_visit) for kind in NODE_TYPES
}


def find_variables(tree: ast.Module) -> Variables:
    collector = _Collector()
    collector.visit(tree)
    owners = [scope.owner_of(name) for _, name, scope, _ in collector.uses]
    for order, ((_, name, scope, binds), owner) in enumerate(zip(collector.uses, owners, strict=True)):
        if scope.function() is not owner:
            owner.captured.setdefault(name, order)
            if binds:
                owner.bindings[name] += 2
                owner.assigned[name] = order
    found = Variables({}, {}, set())
    for (node, name, scope, _), owner in zip(collector.uses, owners, strict=True):
        if scope.kind == "class":  # Its names are looked up in a mapping that may be anyone's.
            found.in_class_bodies.add(node)
        elif owner.shares(name):
            found.shared[node] = Variable(name, owner.kind == "module")
        elif (owner, name) in collector.defined and owner.bindings[name] == 1:
            found.definitions[node] = collector.defined[owner, name]
    return found
