"""Puts a hook around the object of each access: `x.a` becomes `(site[x] if gate.on else x).a`.

The interpreter still makes the access, so its errors, positions and order of evaluation stay as they
were, and no frame, variable or global is added. Sites and the gate are placeholders here, which
`compiling.py` replaces among the code's constants. Where an expression has no call, and so cannot
start a thread, one test of the gate chooses between a hooked copy and the original.
"""

from __future__ import annotations

import ast
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from racecheck.findings.touches import Tag
from racecheck.instrument.escapes import EscapeAnalysis
from racecheck.instrument.flow import TESTABLE, called_name, explains_failed_assert, find_tags
from racecheck.instrument.scopes import Definition, find_variables, mangle
from racecheck.shadow.effects import Hook

SiteFields = tuple[int, int, str, str, int]  # hook, tags, name, text, line
Node = TypeVar("Node", bound=ast.AST)

PLACEHOLDER = "\0racecheck "
GATE = "gate"

NOT_COPIABLE = (
    *(ast.Call, ast.Await, ast.Yield, ast.YieldFrom, ast.NamedExpr, ast.Lambda),
    *(ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp),
)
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
TOUCH_NOTHING = {"isinstance", "issubclass", "range", "super", "type", "int", "float", "id", "abs", "print"}
BASE_CLASS_METHODS = {
    *("append", "appendleft", "extend", "insert", "pop", "popleft", "popitem", "remove", "clear", "sort"),
    *("get", "setdefault", "update", "move_to_end", "add", "discard", "copy", "index", "count", "reverse"),
    *("__getitem__", "__setitem__", "__delitem__", "__contains__", "__len__", "__setattr__", "__delattr__"),
}
NEVER_EVALUATED_HERE = {"annotation", "returns", "type_params", "pattern"}
VARIABLE_HOOKS = {
    True: {ast.Load: Hook.LOAD_GLOBAL, ast.Store: Hook.STORE_GLOBAL, ast.Del: Hook.DELETE_GLOBAL},
    False: {ast.Load: Hook.LOAD_CELL, ast.Store: Hook.STORE_CELL, ast.Del: Hook.DELETE_CELL},
}
ATTRIBUTE_HOOKS = {ast.Load: Hook.LOAD, ast.Store: Hook.STORE, ast.Del: Hook.DELETE}
LOAD = ast.Load()


def at(place: ast.AST, node: Node) -> Node:
    return ast.copy_location(node, place)


def replaced(node: Node, **fields: Any) -> Node:
    copy = type(node).__new__(type(node))
    vars(copy).update(vars(node), **fields)
    return copy


def text_of(node: ast.AST) -> str:
    match node:
        case ast.Name():
            return "" if node.id.startswith("@") else node.id
        case ast.Attribute() if owner := text_of(node.value):
            return f"{owner}.{node.attr}"
        case ast.Subscript() if owner := text_of(node.value):
            return f"{owner}[{text_of(node.slice) or '...'}]"
        case ast.Call(func=ast.Attribute(attr="keys" | "values" | "items", value=owner_node)):
            return text_of(owner_node)
        case ast.Constant(value=str(value)) if len(value) < 40:
            return repr(value)
    return ""


def _bound_names(target: ast.AST | None) -> Iterator[ast.AST]:
    if isinstance(target, ast.Name):
        yield target
    elif isinstance(target, ast.Tuple | ast.List | ast.Starred):
        for each in ast.iter_child_nodes(target):
            yield from _bound_names(each)


class Rewriter:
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
        self.copiable: dict[ast.AST, bool] = {}

    def is_copiable(self, node: ast.AST) -> bool:
        known = self.copiable.get(node)
        if known is None:
            known = not isinstance(node, NOT_COPIABLE) and all(
                map(self.is_copiable, ast.iter_child_nodes(node))
            )
            self.copiable[node] = known
        return known

    def placeholder(self, place: ast.AST, name: object) -> ast.expr:
        # In this form the compiler neither folds a subscript of it nor warns about one.
        value: Any = frozenset({f"{PLACEHOLDER}{name}"})
        parts = (at(place, ast.Constant(each)) for each in (True, value, None))
        return at(place, ast.IfExp(*parts))

    def site(
        self, hook: Hook, tags: int, name: str, access: ast.AST, shown: ast.AST, operand: ast.expr
    ) -> ast.expr:
        """Reports give the line of `access` and the text of `shown`."""
        line = vars(access)["end_lineno" if isinstance(access, ast.Attribute) else "lineno"]
        fields = (hook.value, tags | self.common_tags, name, text_of(shown), line)
        self.hooks_made += 1
        number = self.sites.setdefault(fields, len(self.sites))
        return at(operand, ast.Subscript(self.placeholder(operand, number), operand, LOAD))

    def behind_gate(self, node: ast.expr, build: Callable[[], ast.expr]) -> ast.expr:
        # The compiler saves truth tests across nested `and` and `or`, which must stay next to each other.
        if self.gated or isinstance(node, ast.BoolOp | ast.Starred | ast.Slice) or not self.is_copiable(node):
            return build()
        self.gated, before = True, self.hooks_made
        hooked = build()
        self.gated = False
        if self.hooks_made == before:
            return node
        is_on = at(node, ast.Attribute(at(node, ast.Constant(PLACEHOLDER + GATE)), "on", LOAD))
        return at(node, ast.IfExp(is_on, hooked, node))

    def hooked(
        self, hook: Hook, access: ast.AST, operand: ast.expr, name: str = "", tags: int | None = None
    ) -> ast.expr:
        if operand in self.private.containers or (not isinstance(operand, MAY_BE_SHARED) and name != "join"):
            return self.expression(operand)
        own = self.tags.of.get(access, 0) if tags is None else tags
        own |= Tag.FRESH.value if access in self.private.initializing else 0
        place = access.func if isinstance(access, ast.Call) else access
        return self.behind_gate(
            operand, lambda: self.site(hook, own, name, place, operand, self.expression(operand))
        )

    def read_whole(self, node: ast.expr) -> ast.expr:
        return self.hooked(Hook.OPERAND, node, node, tags=0)

    def stepped(self, loop: ast.AST, iterable: ast.expr) -> ast.expr:
        if (
            iterable in self.private.containers
            or called_name(iterable) == "range"
            or not isinstance(iterable, MAY_BE_SHARED)
        ):
            return self.expression(iterable)
        if any(isinstance(each, NOT_COPIABLE) for each in ast.walk(loop) if each is not loop) or isinstance(
            loop, ast.GeneratorExp
        ):
            # The gate may open while it runs.
            return self.site(Hook.ITERATE, 0, "", iterable, iterable, self.expression(iterable))
        return self.hooked(Hook.ITERATE, iterable, iterable, tags=0)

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

    def announcements(
        self, nodes: list[ast.AST], context: type[ast.expr_context], place: ast.AST
    ) -> list[ast.stmt]:
        """Statements for the bindings that have no value for a hook to wrap."""
        nothing = at(place, ast.Constant(None))
        return [
            at(place, ast.Expr(self.variable(each, context, nothing)))
            for each in nodes
            if each in self.variables.shared
        ]

    def truth(self, node: ast.expr) -> ast.expr:
        if isinstance(node, ast.BoolOp):
            return replaced(node, values=[self.truth(each) for each in node.values])
        if isinstance(node, TESTABLE):
            return self.hooked(Hook.TRUTH, node, node, tags=self.tags.of_truth.get(node, 0))
        return self.expression(node)

    def expression(self, node: ast.expr) -> ast.expr:
        if isinstance(node, ast.Constant) or (
            isinstance(node, ast.Name) and node not in self.variables.shared
        ):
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
            case ast.Name():
                return self.variable(node, ast.Load, node) if isinstance(node.ctx, ast.Load) else node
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
            case ast.Compare(ops=[ast.Eq() | ast.NotEq()], comparators=[right]) if self.may_be_containers(
                node.left, right
            ):
                return replaced(node, left=self.read_whole(node.left), comparators=[self.read_whole(right)])
            case ast.BinOp(op=ast.Add() | ast.BitOr() | ast.BitAnd()) if self.may_be_containers(
                node.left, node.right
            ):
                return replaced(node, left=self.read_whole(node.left), right=self.read_whole(node.right))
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
                    node, value=self.read_whole(node.value), format_spec=self.format_spec(node.format_spec)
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

    @staticmethod
    def may_be_containers(*operands: ast.expr) -> bool:
        return not any(
            isinstance(each, ast.Constant | ast.BinOp | ast.UnaryOp | ast.JoinedStr) for each in operands
        )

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
        return replaced(node, value=self.hooked(hook, node, node.value), slice=self.expression(node.slice))

    def callee(self, node: ast.Call) -> ast.expr:
        if isinstance(node.func, ast.Attribute):
            return self.attribute(node.func, Hook.METHOD, node)
        if (
            called_name(node) in TOUCH_NOTHING
            or node.func in self.variables.definitions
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
            never = at(node, ast.Constant(False))
            self.before_statement.append(at(node, ast.If(never, [at(node, ast.Assign([node], never))], [])))

    def rebuild_children(self, node: Node, **done: Any) -> Node:
        for name, child in ast.iter_fields(node):
            if name not in done and name not in NEVER_EVALUATED_HERE:
                if isinstance(child, list):
                    is_block = child and isinstance(child[0], ast.stmt)
                    done[name] = self.block(child) if is_block else [self.child(each) for each in child]
                else:
                    done[name] = self.child(child)
        return replaced(node, **done)

    def child(self, node: Any) -> Any:
        if isinstance(node, ast.expr):
            return self.expression(node)
        if isinstance(node, ast.keyword) and node.arg is None:
            return replaced(node, value=self.read_whole(node.value))
        return self.rebuild_children(node) if isinstance(node, ast.AST) and node._fields else node

    def block(self, body: list[ast.stmt]) -> list[ast.stmt]:
        outer, result = self.before_statement, []
        for node in body:
            self.before_statement = []
            rewritten = self.statement(node)
            result += [*self.before_statement, rewritten]
        self.before_statement = outer
        return result

    def statement(self, node: ast.stmt) -> ast.stmt:
        match node:
            case ast.Assign():
                return self.assignment(node, node.targets, node.value)
            case ast.AnnAssign():
                return self.assignment(node, [node.target], node.value) if node.value else node
            case ast.AugAssign():
                return self.augmented(node)
            case ast.Delete():
                names = [name for target in node.targets for name in _bound_names(target)]
                self.before_statement += self.announcements(names, ast.Del, node)
            case ast.If() if explains_failed_assert(node):
                return self.rebuild_children(node, test=self.truth(node.test), body=node.body)
            case ast.If() | ast.While() | ast.Assert():
                return self.rebuild_children(node, test=self.truth(node.test))
            case ast.For():
                return self.binding_block(node, [node.target], iter=self.stepped(node, node.iter))
            case ast.AsyncFor():
                return self.binding_block(node, [node.target])
            case ast.With() | ast.AsyncWith():
                return self.binding_block(node, [item.optional_vars for item in node.items])
            case ast.Match():
                return self.rebuild_children(node, subject=self.read_whole(node.subject))
            case ast.ImportFrom(module="__future__"):
                return node
            case ast.Import() | ast.ImportFrom():
                self.before_statement += self.announcements([*node.names], ast.Store, node)
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                return self.definition(node)
        return node if type(node).__name__ == "TypeAlias" else self.rebuild_children(node)

    def definition(self, node: Definition) -> ast.stmt:
        self.before_statement += self.announcements([node], ast.Store, node)
        if not isinstance(node, ast.ClassDef):
            self.escapes.add_function(node)
        outer = self.class_name
        self.class_name = node.name if isinstance(node, ast.ClassDef) else outer
        body = self.block(node.body)
        self.class_name = outer
        return self.rebuild_children(node, body=body)

    def binding_block(
        self, node: ast.For | ast.AsyncFor | ast.With | ast.AsyncWith, targets: list[Any], **done: Any
    ) -> ast.stmt:
        stores = [
            each
            for target in targets
            for name in _bound_names(target)
            for each in self.announcements([name], ast.Store, name)
        ]
        return self.rebuild_children(node, body=[*stores, *self.block(node.body)], **done)

    def assignment(self, node: ast.stmt, targets: list[ast.expr], value: ast.expr) -> ast.stmt:
        unpacks = isinstance(targets[0], ast.Tuple | ast.List) and not isinstance(value, ast.Call)
        names = [name for target in targets for name in _bound_names(target)]
        build = self.read_whole if unpacks else self.expression
        return self.rebuild_children(node, value=self.stored_in(names, value, lambda: build(value)))

    def augmented(self, node: ast.AugAssign) -> ast.stmt:
        target = node.target
        if isinstance(target, ast.Attribute):
            if self.is_copiable(node.value):  # Nothing can synchronise between the read and the write.
                self.tags.of[target] &= ~Tag.FEEDS.value
            return self.rebuild_children(node, target=self.attribute(target, Hook.AUGMENT, target))
        if isinstance(target, ast.Subscript):
            return self.rebuild_children(node, target=self.subscript(target, Hook.AUGMENT_ITEM))
        loaded = replaced(target, ctx=LOAD)
        if target in self.variables.shared:
            read = self.behind_gate(loaded, lambda: self.variable(target, ast.Load, loaded))
            self.before_statement.append(at(target, ast.Expr(read)))

        def with_change() -> ast.expr:
            pair = at(
                node.value, ast.Tuple([at(node.value, replaced(loaded)), self.expression(node.value)], LOAD)
            )
            return self.site(Hook.IN_PLACE, 0, "", node, target, pair)

        def change() -> ast.expr:
            in_place = (
                isinstance(node.op, ast.Add | ast.BitOr) and target not in self.variables.in_class_bodies
            )
            if in_place and self.may_be_containers(node.value):
                return self.behind_gate(node.value, with_change)
            return self.expression(node.value)

        return replaced(node, value=self.stored_in([target], node.value, change))


def rewrite(tree: ast.Module, borrowed: bool = False) -> tuple[ast.Module, list[SiteFields]]:
    """The hooked module, and the sites that its placeholders number."""
    rewriter = Rewriter(tree, borrowed)
    return replaced(tree, body=rewriter.block(tree.body)), list(rewriter.sites)
