"""Which operands of an operator may be containers that it reads, or changes in place."""

from __future__ import annotations

import ast

ON_CONTAINERS = (ast.Add, ast.Sub, ast.BitOr, ast.BitAnd, ast.BitXor)
IN_PLACE_METHODS: dict[type[ast.operator], str] = {
    ast.Add: "__iadd__",
    ast.Sub: "__isub__",
    ast.Mult: "__imul__",
    ast.BitOr: "__ior__",
    ast.BitAnd: "__iand__",
    ast.BitXor: "__ixor__",
}
RETURN_NUMBERS = {"len", "int", "float", "abs", "ord", "round"}


def is_number(node: ast.expr) -> bool:
    match node:
        case ast.Constant(value=value):
            return not isinstance(value, (str, bytes))
        case ast.Call(func=ast.Name(id=name)):
            return name in RETURN_NUMBERS
        case ast.BinOp(left=left, op=op, right=right):
            if isinstance(op, ON_CONTAINERS):
                return is_number(right) or is_number(left)
            if isinstance(op, ast.Mult):
                return is_number(right) and is_number(left)
            return is_number(left) or not isinstance(op, ast.Mod)
    return isinstance(node, ast.UnaryOp)


def _is_text(node: ast.expr) -> bool:
    return isinstance(node, ast.JoinedStr) or (isinstance(node, ast.Constant) and isinstance(node.value, str))


def _paired(left: ast.expr, right: ast.expr) -> list[ast.expr]:
    """No container is added to, or compared with, a number or a string."""
    return [] if any(is_number(each) or _is_text(each) for each in (right, left)) else [left, right]


def operands_read(node: ast.BinOp | ast.Compare) -> list[ast.expr]:
    if isinstance(node, ast.Compare):
        parts, found = [node.left, *node.comparators], []
        for left, op, right in zip(parts, node.ops, parts[1:], strict=False):
            if isinstance(op, (ast.In, ast.NotIn)):
                found += [right] * (len(node.ops) > 1)  # Alone, it has a hook that sees the key.
            elif not isinstance(op, (ast.Is, ast.IsNot)):
                found += _paired(left, right)
        return found
    if isinstance(node.op, ON_CONTAINERS):
        return _paired(node.left, node.right)
    if isinstance(node.op, ast.Mod) and not is_number(node.left) and not is_number(node.right):
        return [node.left, *(node.right.elts if isinstance(node.right, ast.Tuple) else [node.right])]
    if isinstance(node.op, ast.Mult):
        return [each for each in (node.left, node.right) if not is_number(each)]
    return []


def may_change_in_place(node: ast.AugAssign) -> bool:
    return type(node.op) in IN_PLACE_METHODS and (isinstance(node.op, ast.Mult) or not is_number(node.value))


def site_name(node: ast.BinOp | ast.Compare | ast.AugAssign) -> str:
    """Stored replay tokens count the steps at unnamed sites, so no other kind may join these."""
    match node:
        case ast.AugAssign(op=ast.Add() | ast.BitOr(), value=value):
            operands = [value]
        case (
            ast.BinOp(op=ast.Add() | ast.BitOr() | ast.BitAnd(), left=left, right=right)
            | ast.Compare(ops=[ast.Eq() | ast.NotEq()], left=left, comparators=[right])
        ):
            operands = [left, right]
        case _:
            operands = [ast.Constant(None)]
    if not any(isinstance(each, (ast.Constant, ast.BinOp, ast.UnaryOp, ast.JoinedStr)) for each in operands):
        return ""
    return IN_PLACE_METHODS[type(node.op)] if isinstance(node, ast.AugAssign) else "operator"
