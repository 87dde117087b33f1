"""Small questions about syntax trees. The `ast` module's own helpers are too slow for a cold start."""

from __future__ import annotations

import ast
import sys
from collections.abc import Iterator
from typing import Any, TypeVar

Node = TypeVar("Node", bound=ast.AST)

# The compiler gives code from here the position of the instruction before it.
NOWHERE = ast.Pass(lineno=-1, end_lineno=-1, col_offset=-1, end_col_offset=-1)
LITERALS = (
    *(ast.Constant, ast.JoinedStr, ast.Tuple, ast.List, ast.Set, ast.Dict),
    *(ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp),
    getattr(ast, "TemplateStr", ast.JoinedStr),
)
HOLD_NO_CODE = {"ctx", "op", "ops", "id", "attr", "arg", "name", "kind", "type_comment"}
NODE_TYPES = [kind for kind in vars(ast).values() if isinstance(kind, type) and issubclass(kind, ast.AST)]
CODE_FIELDS = {kind: [name for name in kind._fields if name not in HOLD_NO_CODE] for kind in NODE_TYPES}
LEAVES = {ast.Name, ast.Constant}


def children(node: ast.AST) -> list[ast.AST]:
    found: list[ast.AST] = []
    for name in CODE_FIELDS[type(node)]:
        child = getattr(node, name, None)
        if isinstance(child, ast.AST):
            found.append(child)
        elif isinstance(child, list):
            found += [each for each in child if isinstance(each, ast.AST)]
    return found


def walk(root: ast.AST) -> list[ast.AST]:
    """In the order of `ast.walk`, without operators and contexts."""
    found = [root]
    for node in found:
        if type(node) not in LEAVES:
            found += children(node)
    return found


def at(place: Any, node: Node) -> Node:
    placed: Any = node
    placed.lineno, placed.col_offset = place.lineno, place.col_offset
    placed.end_lineno, placed.end_col_offset = place.end_lineno, place.end_col_offset
    return node


def replaced(node: Node, **fields: Any) -> Node:
    copy = type(node).__new__(type(node))
    copy.__dict__ = node.__dict__ | fields
    return copy


def is_on_one_line(node: ast.expr) -> bool:
    return 0 <= node.lineno == (node.end_lineno or node.lineno)


def first_to_run(node: ast.expr) -> ast.expr:
    """A part on whose line the expression begins to run: code put there adds no line to a trace."""
    while not is_on_one_line(node):
        match node:
            case (
                ast.Attribute(value=part)
                | ast.Subscript(value=part)
                | ast.Await(value=part)
                | ast.NamedExpr(value=part)
                | ast.Call(func=part)
                | ast.BinOp(left=part)
                | ast.Compare(left=part)
                | ast.UnaryOp(operand=part)
                | ast.BoolOp(values=[part, *_])
                | ast.IfExp(test=part)
            ):
                node = part
            case (
                ast.Tuple(elts=[part, *_] as parts)
                | ast.List(elts=[part, *_] as parts)
                | ast.Set(elts=[part, *_] as parts)
            ) if not isinstance(part, ast.Starred) and not all(type(each) is ast.Constant for each in parts):
                node = part
            case ast.Dict(keys=[ast.expr() as key, *_], values=[value, *_]):
                node = value if isinstance(key, ast.Constant) else key
            case ast.ListComp() | ast.SetComp() | ast.DictComp() if sys.version_info >= (3, 12):
                node = node.generators[0].iter
            case _:
                break
    return node


def may_draw_warning(node: ast.AST) -> bool:
    """Whether the compiler may warn of this, as of `x is 1`. It would warn of each copy."""
    if isinstance(node, ast.Compare) and any(isinstance(op, (ast.Is, ast.IsNot)) for op in node.ops):
        return any(
            isinstance(each, (ast.UnaryOp, ast.BinOp, ast.Tuple))
            or (isinstance(each, ast.Constant) and each.value is not None)
            for each in (node.left, *node.comparators)
        )
    return isinstance(node, ast.Subscript) and isinstance(node.value, LITERALS)


def explains_failed_assert(node: ast.If) -> bool:
    """Whether the body is the long failure message that pytest wrote for an `assert`."""
    match node.body[-1]:
        case ast.Raise(exc=ast.Call(args=[ast.Call(func=ast.Attribute(value=ast.Name(id="@pytest_ar")))])):
            return True
    return False


def bound_names(target: ast.AST | None) -> Iterator[ast.AST]:
    if isinstance(target, ast.Name):
        yield target
    elif isinstance(target, (ast.Tuple, ast.List, ast.Starred)):
        for each in children(target):
            yield from bound_names(each)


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
