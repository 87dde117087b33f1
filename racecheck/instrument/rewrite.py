"""Rewrites a module's statements. `expressions.py` says what a hook looks like."""

from __future__ import annotations

import ast
from collections.abc import Callable
from functools import partial
from typing import Any

from racecheck.findings.touches import Tag
from racecheck.instrument.expressions import LOAD, ExpressionRewriter, SiteFields
from racecheck.instrument.nodes import at, bound_names, explains_failed_assert, first_to_run, replaced
from racecheck.instrument.operators import may_change_in_place, site_name
from racecheck.instrument.scopes import Definition
from racecheck.shadow.effects import Hook

GATED_STATEMENTS = (ast.While, ast.For, ast.AugAssign)
SIMPLE_STATEMENTS = (
    *(ast.Assign, ast.AugAssign, ast.Delete, ast.Expr),
    *(ast.Pass, ast.Break, ast.Continue, ast.Return),
)


def _header(node: ast.stmt) -> ast.expr | ast.stmt:
    return node.test if isinstance(node, ast.While) else node.iter if isinstance(node, ast.For) else node


class Rewriter(ExpressionRewriter):
    finally_depth = 0  # The compiler warns of each copy of a `return` there.

    def each_child(self, nodes: list[Any]) -> list[Any]:
        return self.block(nodes) if isinstance(nodes[0], ast.stmt) else super().each_child(nodes)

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

    def block(self, body: list[ast.stmt]) -> list[ast.stmt]:
        outer, result = self.before_statement, []
        for node in body:
            self.before_statement = []
            rewritten = self.behind_one_gate(node) if self.needs_one_gate(node) else self.statement(node)
            result += [*self.before_statement, rewritten]
        self.before_statement = outer
        return result

    def makes_no_call(self, node: ast.stmt) -> bool:
        """A loop over anything but a range may be calling a generator."""
        match node:
            case ast.While(test=test) | ast.If(test=test):
                parts = [test]
            case ast.For(iter=ast.Call(func=ast.Name(id="range"), args=bounds), target=target):
                parts = [target, *bounds]
            case _:
                return isinstance(node, SIMPLE_STATEMENTS) and self.is_copiable(node)
        return all(map(self.is_copiable, parts)) and all(map(self.makes_no_call, node.body + node.orelse))

    def needs_one_gate(self, node: ast.stmt) -> bool:
        """Otherwise a loop would test it in each round, an update twice, and a swap would build a tuple."""
        is_swap = isinstance(node, ast.Assign) and isinstance(node.value, ast.Tuple)
        if self.gated or self.finally_depth or not (is_swap or isinstance(node, GATED_STATEMENTS)):
            return False
        return node.lineno == _header(node).end_lineno and self.makes_no_call(node)

    def behind_one_gate(self, node: ast.stmt) -> ast.stmt:
        hooked = self.inside_gate(lambda: self.statement(node))
        return at(_header(node), ast.If(self.gate(_header(node)), [hooked], [node])) if hooked else node

    def statement(self, node: ast.stmt) -> ast.stmt:
        match node:
            case ast.Assign():
                return self.assignment(node, node.targets, node.value)
            case ast.AnnAssign():
                return self.assignment(node, [node.target], node.value) if node.value else node
            case ast.AugAssign():
                return self.augmented(node)
            case ast.Expr():
                # Where two copies met again, the value would be dropped on no line, which shows in a trace.
                return replaced(node, value=self.rebuild(node.value))
            case ast.Assert(test=ast.Tuple()):  # The compiler warns that it is always true.
                return node
            case ast.Delete():
                names = [name for target in node.targets for name in bound_names(target)]
                self.before_statement += self.announcements(names, ast.Del, names[0] if names else node)
            case ast.If() if explains_failed_assert(node):
                return self.rebuild_children(node, test=self.truth(node.test), body=node.body)
            case ast.If() | ast.While() | ast.Assert():
                return self.rebuild_children(node, test=self.truth(node.test))
            case ast.For():
                return self.binding_block(node, [node.target], iter=self.stepped(node, node.iter))
            case ast.AsyncFor():
                return self.binding_block(node, [node.target])
            case ast.With():
                items = [self.entered(each) for each in node.items]
                return self.binding_block(node, [item.optional_vars for item in node.items], items=items)
            case ast.AsyncWith():
                return self.binding_block(node, [item.optional_vars for item in node.items])
            case ast.Try() | ast.TryStar() if node.finalbody:
                rebuilt = self.rebuild_children(node, finalbody=[])
                self.finally_depth += 1
                rebuilt.finalbody = self.block(node.finalbody)
                self.finally_depth -= 1
                return rebuilt
            case ast.Match():
                return self.rebuild_children(node, subject=self.matched(node))
            case ast.ImportFrom(module="__future__"):
                return node
            case ast.Import() | ast.ImportFrom():
                self.before_statement += self.announcements([*node.names], ast.Store, node)
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                return self.definition(node)
        return node if type(node).__name__ == "TypeAlias" else self.rebuild_children(node)

    def entered(self, item: ast.withitem) -> ast.withitem:
        manager = item.context_expr
        if not isinstance(manager, (ast.Name, ast.Attribute, ast.Subscript)):
            return self.rebuild_children(item)
        return self.rebuild_children(
            item, context_expr=self.hooked(Hook.ENTER, manager, manager, "__enter__", 0)
        )

    def matched(self, node: ast.Match) -> ast.expr:
        subject, patterns = node.subject, (each for case in node.cases for each in ast.walk(case.pattern))
        if not any(isinstance(each, ast.MatchClass) for each in patterns):
            return self.read_whole(subject)
        return self.behind_gate(
            subject, lambda: self.site(Hook.OPERAND, 0, "pattern", subject, subject, self.read_whole(subject))
        )

    def definition(self, node: Definition) -> ast.stmt:
        first = first_to_run(node.decorator_list[0]) if node.decorator_list else node
        self.before_statement += self.announcements([node], ast.Store, first)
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
        names = [name for target in targets for name in bound_names(target)]
        stores = self.announcements(names, ast.Store, names[-1] if names else node)
        return self.rebuild_children(node, body=[*stores, *self.block(node.body)], **done)

    def assignment(self, node: ast.stmt, targets: list[ast.expr], value: ast.expr) -> ast.stmt:
        if isinstance(value, ast.Constant) and self.variables.are_private(targets):
            return node
        unpacks = isinstance(targets[0], (ast.Tuple, ast.List)) and not isinstance(value, ast.Call)
        names = [name for target in targets for name in bound_names(target)]
        build: Callable[[ast.expr], ast.expr] = self.read_whole if unpacks else self.expression
        if isinstance(getattr(targets[0], "slice", None), ast.Slice):
            build = partial(self.read_whole, name="slice", tags=Tag.OPERATES.value)
        return self.rebuild_children(node, value=self.stored_in(names, value, lambda: build(value)))

    def augmented(self, node: ast.AugAssign) -> ast.stmt:
        target = node.target
        if isinstance(target, ast.Attribute):
            if self.is_copiable(node.value):  # Nothing can synchronise between the read and the write.
                self.tags.of[target] |= Tag.AT_ONCE.value
            return self.rebuild_children(node, target=self.attribute(target, Hook.AUGMENT, target))
        if isinstance(target, ast.Subscript):
            return self.rebuild_children(node, target=self.subscript(target, Hook.AUGMENT_ITEM))
        loaded = replaced(target, ctx=LOAD)
        if target in self.variables.shared:
            read = at(target, ast.Expr(self.variable(target, ast.Load, loaded)))
            self.before_statement.append(at(target, ast.If(self.gate(target), [read], [])))

        def with_change() -> ast.expr:
            first = at(first_to_run(node.value), replaced(loaded))
            source = self.expression(node.value)
            hook = self.site(Hook.IN_PLACE, 0, site_name(node), node, target, first)
            return at(node.value, ast.Subscript(hook, source, LOAD))

        def change() -> ast.expr:
            if may_change_in_place(node) and target not in self.variables.in_class_bodies:
                return self.behind_gate(node.value, with_change)
            return self.expression(node.value)

        return replaced(node, value=self.stored_in([target], node.value, change))


def rewrite(tree: ast.Module, borrowed: bool = False) -> tuple[ast.Module, list[SiteFields]]:
    """The hooked module, and the sites that its placeholders number."""
    rewriter = Rewriter(tree, borrowed)
    return replaced(tree, body=rewriter.block(tree.body)), list(rewriter.sites)
