"""Puts a hook around the object of each access: `x.a` becomes `(site[x] if gate.on else x).a`.

The interpreter still makes the access, so its errors, positions and order of evaluation stay as they
were, and no frame, variable or global is added. Sites and the gate are placeholders here, which
`compiling.py` replaces among the code's constants. Where an expression has no call, and so cannot
start a thread, one test of the gate chooses between a hooked copy and the original. So it is with some
statements, such as a loop.
"""

from __future__ import annotations

import ast
import sys
from collections.abc import Callable
from typing import Any

from racecheck.findings.touches import Tag
from racecheck.instrument.escapes import EscapeAnalysis
from racecheck.instrument.flow import TESTABLE, called_name, find_tags
from racecheck.instrument.names import CONTAINER_METHODS
from racecheck.instrument.nodes import (
    CODE_FIELDS,
    LEAVES,
    LITERALS,
    NOWHERE,
    Node,
    at,
    children,
    first_to_run,
    is_on_one_line,
    may_draw_warning,
    replaced,
    text_of,
    walk,
)
from racecheck.instrument.operators import operands_read, site_name
from racecheck.instrument.scopes import Definition, find_variables, mangle
from racecheck.shadow.effects import Hook

SiteFields = tuple[int, int, str, str, int]  # hook, tags, name, text, line

PLACEHOLDER = b"\0racecheck %d"
GATE = b"\0racecheck gate"

NOT_COPIABLE = {
    *(ast.Call, ast.Await, ast.Yield, ast.YieldFrom, ast.NamedExpr, ast.Lambda),
    *(ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp),
}
MAY_BE_SHARED = (
    ast.Name,
    ast.Attribute,
    ast.Subscript,
    ast.Call,
    ast.NamedExpr,
    ast.IfExp,
    ast.BoolOp,
    ast.Await,
)
TOUCH_NOTHING = {"isinstance", "issubclass", "range", "super", "type", "id", "abs"}
TAKE_CONTAINERS = {"heapq", "bisect", "copy", "json", "random", "operator", "list", "dict", "set", "object"}
DRAINING = {"all", "any", "frozenset", "list", "set", "sum", "tuple"}
CONTAINER_HOOKS = {hook for hook in Hook if Hook.METHOD <= hook <= Hook.IN_PLACE}
BASE_CLASS_METHODS = {
    *CONTAINER_METHODS,
    *("__getitem__", "__setitem__", "__delitem__", "__contains__", "__len__", "__setattr__", "__delattr__"),
}
NEVER_EVALUATED_HERE = {"annotation", "returns", "type_params", "pattern"}
VARIABLE_HOOKS = {
    True: {ast.Load: Hook.LOAD_GLOBAL, ast.Store: Hook.STORE_GLOBAL, ast.Del: Hook.DELETE_GLOBAL},
    False: {ast.Load: Hook.LOAD_CELL, ast.Store: Hook.STORE_CELL, ast.Del: Hook.DELETE_CELL},
}
ATTRIBUTE_HOOKS = {ast.Load: Hook.LOAD, ast.Store: Hook.STORE, ast.Del: Hook.DELETE}
LOAD = ast.Load()


def _drains_generator(node: ast.Call) -> bool:
    """The generator has its own hooks, and newer compilers turn such a call into a loop."""
    return called_name(node) in DRAINING and [type(each) for each in node.args] == [ast.GeneratorExp]


def _is_plain(definition: Definition | None) -> bool:
    """A decorator or a base class may put code that is not instrumented behind its name."""
    return definition is not None and not definition.decorator_list and not getattr(definition, "bases", None)


def _may_hold_shared(node: ast.expr) -> bool:
    return isinstance(node, (ast.List, ast.Tuple, ast.Dict)) and any(
        isinstance(each, MAY_BE_SHARED) or _may_hold_shared(each)
        for each in (node.values if isinstance(node, ast.Dict) else node.elts)
    )


def _placeholder(number: int, operand: ast.expr) -> ast.expr:
    place, name = first_to_run(operand), PLACEHOLDER % number
    if type(operand) in (ast.Name, ast.Attribute, ast.Call) and getattr(operand, "id", "") != "__debug__":
        return at(place, ast.Constant(name))
    # In this dearer form the compiler neither folds a constant subscript of it nor warns about one.
    value: Any = frozenset({name})
    constant = at(place, ast.Constant(value))
    return at(place, ast.IfExp(constant, constant, constant))


class ExpressionRewriter:
    """Expressions are rebuilt rather than changed, since the original may be kept beside its copy."""

    def __init__(self, tree: ast.Module, borrowed: bool) -> None:
        self.variables = find_variables(tree)
        self.tags = find_tags(tree, self.variables)
        self.escapes = EscapeAnalysis(self.variables)
        self.private = self.escapes.private
        self.common_tags = Tag.BORROWED.value if borrowed else 0
        self.sites: dict[SiteFields, int] = {}
        self.hooks_made = 0
        self.gated = False
        self.class_name = ""
        self.before_statement: list[ast.stmt] = []
        self.operands: set[ast.AST] = set()  # of hooks
        self.gates: dict[int, ast.expr] = {}  # by line
        self.copiable: dict[ast.AST, bool] = {}

    def is_copiable(self, node: ast.AST) -> bool:
        if type(node) in LEAVES:
            return True
        known = self.copiable.get(node)
        if known is None:
            known = self.copiable[node] = (
                type(node) not in NOT_COPIABLE
                and getattr(node, "attr", "") != "__dict__"
                and not may_draw_warning(node)
                and all(map(self.is_copiable, children(node)))
            )
        return known

    def site(
        self, hook: Hook, tags: int, name: str, access: ast.AST, shown: ast.AST, operand: ast.expr
    ) -> ast.expr:
        """Reports give the line of `access` and the text of `shown`."""
        line = vars(access)["end_lineno" if isinstance(access, ast.Attribute) else "lineno"]
        if hook in CONTAINER_HOOKS:  # so that reports give a container one name
            shown = self.tags.aliases.get(shown, shown)
        fields = (int(hook), tags | self.common_tags, name, text_of(shown), line)
        self.hooks_made += 1
        number = self.sites.setdefault(fields, len(self.sites))
        call = ast.Subscript(_placeholder(number, operand), operand, LOAD)
        # A chain of calls ends on its last line. A loop or a test then goes back to the first anyway.
        ends_lower = isinstance(operand, (ast.Attribute, ast.Call)) and not is_on_one_line(operand)
        return at(NOWHERE if ends_lower and hook not in (Hook.TRUTH, Hook.ITERATE) else operand, call)

    def gate(self, place: ast.expr | ast.stmt) -> ast.expr:
        """It cannot raise, so only its line shows, and one node serves that line."""
        if place.lineno not in self.gates:
            gate = at(place, ast.Constant(GATE))
            self.gates[place.lineno] = at(place, ast.Attribute(gate, "on", LOAD))
        return self.gates[place.lineno]

    def behind_gate(self, node: ast.expr, build: Callable[[], ast.expr]) -> ast.expr:
        # The compiler saves truth tests across nested `and` and `or`, which must stay next to each other.
        if self.gated or isinstance(node, (ast.BoolOp, ast.Starred, ast.Slice)):
            return build()
        if not is_on_one_line(node) or not self.is_copiable(node):
            return build()
        hooked = self.inside_gate(build)
        return at(node, ast.IfExp(self.gate(node), hooked, node)) if hooked else node

    def inside_gate(self, build: Callable[[], Node]) -> Node | None:
        """The copy that runs while the gate is open, unless it has no hook."""
        self.gated, before = True, self.hooks_made
        hooked = build()
        self.gated = False
        return hooked if self.hooks_made > before else None

    def hooked(
        self, hook: Hook, access: ast.AST, operand: ast.expr, name: str = "", tags: int | None = None
    ) -> ast.expr:
        is_given_some = (
            isinstance(access, ast.Call) and hook is Hook.METHOD and (access.args or access.keywords)
        )
        if operand in self.private.containers or not (isinstance(operand, MAY_BE_SHARED) or is_given_some):
            return self.expression(operand)
        self.operands.add(operand)
        own = self.tags.of.get(access, 0) if tags is None else tags
        own |= Tag.FRESH.value if access in self.private.initializing else 0
        place = access.func if isinstance(access, ast.Call) else access
        shown = operand
        if (
            isinstance(access, ast.Call)
            and access.args
            and (
                name == "join"
                or not isinstance(operand, MAY_BE_SHARED)
                or text_of(operand) in TAKE_CONTAINERS
            )
        ):
            shown = access.args[0]
        return self.behind_gate(
            operand, lambda: self.site(hook, own, name, place, shown, self.expression(operand))
        )

    def read_whole(self, node: ast.expr, name: str = "", tags: int = 0) -> ast.expr:
        return self.hooked(Hook.OPERAND, node, node, name, self.tags.of_whole.get(node, 0) | tags)

    def read_inside(self, node: ast.expr, name: str = "", tags: int = 0) -> ast.expr:
        """For an operand that is compared or formatted, which reads even the items of a display."""
        if not _may_hold_shared(node):
            return self.read_whole(node, name, tags)
        return self.behind_gate(
            node, lambda: self.site(Hook.OPERAND, 0, name or "operator", node, node, self.expression(node))
        )

    def operator(self, node: ast.BinOp | ast.Compare) -> ast.expr:
        read, name = operands_read(node), site_name(node)

        def operand(each: ast.expr) -> ast.expr:
            if isinstance(each, ast.Tuple) and any(part in read for part in each.elts):  # "%s" % (items,)
                return replaced(each, elts=[*map(operand, each.elts)])
            if each not in read or (name and each in self.private.results):
                return self.expression(each)
            looks_inside = isinstance(node, ast.Compare) or isinstance(node.op, ast.Mod)
            may_format = looks_inside and isinstance(node, ast.BinOp) and each is not node.left
            tags = 0 if may_format else Tag.OPERATES.value
            return (self.read_inside if looks_inside else self.read_whole)(each, name, tags)

        if isinstance(node, ast.BinOp):
            return replaced(node, left=operand(node.left), right=operand(node.right))
        return replaced(node, left=operand(node.left), comparators=[*map(operand, node.comparators)])

    def owner_of_namespace(self, namespace: ast.expr, owner: ast.expr) -> ast.expr:
        """Not behind the gate, since the dict may be kept until a thread starts."""
        tags = Tag.AT_ONCE.value if namespace in self.operands else 0
        return self.site(Hook.NAMESPACE, tags, "", namespace, owner, self.expression(owner))

    def stepped(self, loop: ast.AST, iterable: ast.expr) -> ast.expr:
        if (
            iterable in self.private.containers
            or called_name(iterable) == "range"
            or not isinstance(iterable, MAY_BE_SHARED)
        ):
            return self.expression(iterable)
        tags = self.tags.of_whole.get(iterable, 0)
        if isinstance(loop, ast.GeneratorExp) or not NOT_COPIABLE.isdisjoint(map(type, walk(loop)[1:])):
            # The gate may open while it runs.
            return self.site(Hook.ITERATE, tags, "", iterable, iterable, self.expression(iterable))
        return self.hooked(Hook.ITERATE, iterable, iterable, tags=tags)

    def variable(self, node: ast.AST, context: type[ast.expr_context], operand: ast.expr) -> ast.expr:
        variable = self.variables.shared[node]
        hook = VARIABLE_HOOKS[variable.is_global][context]
        return self.site(hook, self.tags.of.get(node, 0), variable.name, node, operand, operand)

    def stored_in(self, targets: list[ast.AST], value: ast.expr, build: Callable[[], ast.expr]) -> ast.expr:
        shared = [each for each in targets if each in self.variables.shared]

        def with_stores() -> ast.expr:
            result = build()
            for each in shared:
                result = self.variable(each, ast.Store, result)
            return result

        return self.behind_gate(value, with_stores) if shared else build()

    def truth(self, node: ast.expr) -> ast.expr:
        if isinstance(node, ast.BoolOp):
            return replaced(node, values=[self.truth(each) for each in node.values])
        if isinstance(node, TESTABLE):
            return self.hooked(Hook.TRUTH, node, node, tags=self.tags.of_truth.get(node, 0))
        return self.expression(node)

    def needs_no_hook(self, node: ast.AST) -> bool:
        return type(node) in LEAVES and node not in self.variables.shared

    def expression(self, node: ast.expr) -> ast.expr:
        if self.needs_no_hook(node):
            return node
        # Some nodes only make sense directly inside their parent.
        is_part = type(node).__name__ in ("FormattedValue", "Interpolation")
        if is_part or not isinstance(getattr(node, "ctx", LOAD), ast.Load) or self.keeps_shape(node):
            return self.rebuild(node)
        return self.behind_gate(node, lambda: self.rebuild(node))

    @staticmethod
    def keeps_shape(node: ast.expr) -> bool:
        if isinstance(node, ast.UnaryOp):
            return isinstance(node.operand, ast.BoolOp)
        return isinstance(node, ast.Tuple) and any(isinstance(each, ast.Slice) for each in node.elts)

    def rebuild(self, node: ast.expr) -> ast.expr:
        match node:
            case ast.Constant():
                return node
            case ast.Name():
                is_read = isinstance(node.ctx, ast.Load) and node in self.variables.shared
                return self.variable(node, ast.Load, node) if is_read else node
            case ast.Attribute(attr="__dict__", ctx=ast.Load()) if isinstance(node.value, MAY_BE_SHARED):
                return replaced(node, value=self.owner_of_namespace(node, node.value))
            case ast.Call(func=ast.Name(id="vars"), args=[owner]) if isinstance(owner, MAY_BE_SHARED):
                return self.rebuild_children(node, args=[self.owner_of_namespace(node, owner)])
            case ast.Attribute():
                if isinstance(node.ctx, ast.Store):
                    self.keep_static_attribute(node)
                return self.attribute(node, ATTRIBUTE_HOOKS[type(node.ctx)], node)
            case ast.Subscript():
                return self.subscript(
                    node, Hook.LOAD_ITEM if isinstance(node.ctx, ast.Load) else Hook.STORE_ITEM
                )
            case ast.Call():
                return self.rebuild_children(node, func=self.callee(node))
            case ast.Compare(ops=[ast.In() | ast.NotIn()]):
                left = self.expression(node.left)
                return replaced(
                    node, left=left, comparators=[self.hooked(Hook.CONTAINS, node, node.comparators[0])]
                )
            case ast.Compare() | ast.BinOp():
                return self.operator(node)
            case ast.BoolOp():
                return replaced(
                    node, values=[*map(self.truth, node.values[:-1]), self.expression(node.values[-1])]
                )
            case ast.UnaryOp(op=ast.Not()):
                return replaced(node, operand=self.truth(node.operand))
            case ast.IfExp():
                return self.rebuild_children(node, test=self.truth(node.test))
            case ast.Starred(ctx=ast.Load()):
                return replaced(node, value=self.read_whole(node.value))
            case ast.FormattedValue():
                return replaced(
                    node, value=self.read_inside(node.value), format_spec=self.format_spec(node.format_spec)
                )
            case ast.Dict():
                pairs = zip(node.keys, node.values, strict=True)
                return self.rebuild_children(
                    node, values=[self.expression(v) if k else self.read_whole(v) for k, v in pairs]
                )
            case ast.NamedExpr():
                return replaced(
                    node, value=self.stored_in([node.target], node.value, lambda: self.expression(node.value))
                )
            case ast.YieldFrom():
                return replaced(node, value=self.stepped(ast.Expr(node), node.value))
            case ast.ListComp() | ast.SetComp() | ast.DictComp() | ast.GeneratorExp():
                return self.rebuild_children(
                    node, generators=[self.generator(node, each) for each in node.generators]
                )
        if type(node).__name__ == "Interpolation":
            return self.rebuild_children(node, format_spec=self.format_spec(vars(node)["format_spec"]))
        return self.rebuild_children(node)

    def format_spec(self, node: ast.expr | None) -> ast.expr | None:
        return node and self.rebuild_children(node)

    def generator(self, loop: ast.expr, node: ast.comprehension) -> ast.comprehension:
        iterable = self.expression(node.iter) if node.is_async else self.stepped(loop, node.iter)
        return self.rebuild_children(node, iter=iterable, ifs=[self.truth(each) for each in node.ifs])

    def attribute(self, node: ast.Attribute, hook: Hook, access: ast.AST) -> ast.expr:
        if called_name(node.value) == "super" and not (
            hook is Hook.METHOD and node.attr in BASE_CLASS_METHODS
        ):
            return self.rebuild_children(node)
        return replaced(node, value=self.hooked(hook, access, node.value, mangle(node.attr, self.class_name)))

    def subscript(self, node: ast.Subscript, hook: Hook) -> ast.expr:
        if isinstance(node.value, LITERALS):  # The compiler may warn of a missing comma.
            return replaced(node, value=self.rebuild(node.value), slice=self.rebuild(node.slice))
        return replaced(node, value=self.hooked(hook, node, node.value), slice=self.expression(node.slice))

    def callee(self, node: ast.Call) -> ast.expr:
        if isinstance(node.func, ast.Attribute):
            return self.attribute(node.func, Hook.METHOD, node)
        if isinstance(node.func, LITERALS):  # The compiler warns of a missing comma.
            return node.func
        if (
            called_name(node) in TOUCH_NOTHING
            or _drains_generator(node)
            or _is_plain(self.variables.definitions.get(node.func))
            or node.func in self.private.containers
        ):
            return self.expression(node.func)
        tags, shown = self.tags.of.get(node, 0), node.args[0] if node.args else node.func
        return self.behind_gate(
            node.func,
            lambda: self.site(Hook.CALL, tags, called_name(node), node, shown, self.expression(node.func)),
        )

    def keep_static_attribute(self, node: ast.Attribute) -> None:
        """A class's `__static_attributes__` lists what the source stores in `self`, dead code included."""
        if sys.version_info >= (3, 13) and getattr(node.value, "id", "") == "self":
            never = at(NOWHERE, ast.Constant(False))
            store = at(NOWHERE, ast.Assign([node], never))
            self.before_statement.append(at(NOWHERE, ast.If(never, [store], [])))

    def rebuild_children(self, node: Node, **done: Any) -> Node:
        for name in CODE_FIELDS[type(node)]:
            if name not in done and name not in NEVER_EVALUATED_HERE:
                child = getattr(node, name, None)
                if isinstance(child, ast.AST):
                    done[name] = self.child(child)
                elif child and isinstance(child, list):
                    done[name] = self.each_child(child)
        return replaced(node, **done)

    def each_child(self, nodes: list[Any]) -> list[Any]:
        return [each if self.needs_no_hook(each) else self.child(each) for each in nodes]

    def child(self, node: Any) -> Any:
        if isinstance(node, ast.expr):
            return self.expression(node)
        if isinstance(node, ast.keyword) and node.arg is None:
            return replaced(node, value=self.read_whole(node.value))
        return self.rebuild_children(node) if isinstance(node, ast.AST) else node
