"""Follows values through each function in one pass, so that `intents.py` can tag its accesses."""

from __future__ import annotations

import ast
from collections.abc import Iterable
from itertools import count

from racecheck.findings.touches import Tag
from racecheck.instrument.escapes import DISPLAYS, makes_container
from racecheck.instrument.intents import MODULE, Intents, Read, ReadKind, Tags, Value, merged
from racecheck.instrument.names import (
    ADDING_METHODS,
    CHANGING_METHODS,
    CONTAINER_TYPES,
    REMOVING_METHODS,
    VIEWS,
)
from racecheck.instrument.nodes import explains_failed_assert
from racecheck.instrument.scopes import Comprehension, Function, Variables, parameters
from racecheck.instrument.summaries import Summaries, summarize

EXPECTED_ERRORS = {"AttributeError", "IndexError", "KeyError", "LookupError", "StopIteration", "ValueError"}
SNAPSHOTS = {"list", "tuple", "set", "dict", "sorted", "min", "max", "iter", "choice"}
NEED_AN_ITEM = {"heappop": True, "heapreplace": True, "min": False, "max": False, "choice": False}  # removes?
TESTABLE = (ast.Name, ast.Attribute, ast.Subscript, ast.NamedExpr)


def called_name(node: ast.AST) -> str:
    if isinstance(node, ast.Call):
        return getattr(node.func, "attr", None) or getattr(node.func, "id", "")
    return ""


def _expects_errors(nodes: Iterable[ast.AST | None]) -> bool:
    return any(
        getattr(each, "id", "") in EXPECTED_ERRORS for node in nodes if node for each in ast.walk(node)
    )


def _is_empty_container(node: ast.expr) -> bool:
    if isinstance(node, ast.Call):
        return called_name(node) in CONTAINER_TYPES and not node.args
    return isinstance(node, ast.List | ast.Tuple | ast.Dict) and not any(
        map(_is_expression, ast.iter_child_nodes(node))
    )


def _is_expression(node: ast.AST) -> bool:
    return isinstance(node, ast.expr)


class _Flow:
    def __init__(self, variables: Variables, tags: Tags, methods: Summaries) -> None:
        self.methods = methods
        self.variables = variables
        self.intents = Intents(tags, methods.returned)
        self.locals: dict[str, Value] = {}
        self.made_here: set[str] = set()  # spellings of new containers
        self.compared: tuple[Read, ...] = ()  # in the latest condition
        self.versions = count()

    def nested(self, node: Function | ast.ClassDef) -> None:
        inner = _Flow(self.variables, self.intents.tags, self.methods)
        for each in [] if isinstance(node, ast.ClassDef) else parameters(node):
            if each.arg not in ("self", "cls"):
                inner.locals[each.arg] = Value(each.arg, (Read("argument", each),))
        if isinstance(node, ast.Lambda):
            inner.intents.give_back(inner.value(node.body))
        else:
            inner.block(node.body)

    def block(self, body: list[ast.stmt]) -> None:
        for node in body:
            self.statement(node)

    def branches(self, *bodies: list[ast.stmt]) -> None:
        before, guards = self.locals, self.intents.guards
        ends = []
        for body in bodies:
            self.locals, self.intents.guards = dict(before), dict(guards)
            self.block(body)
            if not (body and isinstance(body[-1], ast.Return | ast.Raise)):
                ends.append(self.locals)
        self.locals, self.intents.guards = dict(before), guards
        for name in {name for end in ends for name in end if end[name] is not before.get(name)}:
            values = [end[name] for end in ends if name in end]
            origins, copies = merged(*(v.origins for v in values)), merged(*(v.copies for v in values))
            same = len({value.spelling for value in values}) == 1
            self.locals[name] = Value(
                values[0].spelling if same else self.new_spelling(name), origins, copies
            )

    def conditional(self, node: ast.If) -> None:
        self.compared = ()
        self.test(node.test)
        if not explains_failed_assert(node):
            compared = self.intents.deciding = self.compared
            self.branches(node.body, node.orelse)
            leaves = isinstance(node.body[-1], ast.Return | ast.Raise | ast.Continue | ast.Break)
            self.intents.deciding = compared if leaves else ()

    def new_spelling(self, name: str) -> str:
        return f"{name}#{next(self.versions)}"

    def protecting(self, body: list[ast.stmt], protected: bool) -> None:
        before = self.intents.protected
        self.intents.protected |= protected
        self.block(body)
        self.intents.protected = before

    def statement(self, node: ast.stmt) -> None:
        match node:
            case ast.Assign():
                self.assign(node.targets, node.value)
            case ast.AnnAssign():
                if node.value:
                    self.assign([node.target], node.value)
            case ast.AugAssign():
                old, change = self.value(node.target), self.value(node.value)
                self.store(node.target, Value("", merged(old.origins, change.origins)))
                if isinstance(node.target, ast.Name) and isinstance(node.value, DISPLAYS):
                    self.intents.tags.of.pop(node.target, None)  # changed in place
                elif not isinstance(node.target, ast.Name):
                    self.intents.mark(node.target, Tag.FEEDS | Tag.UPDATES)
            case ast.Delete():
                for target in node.targets:
                    self.value(target)
            case ast.Return(value=ast.expr() as result):
                self.intents.give_back(self.value(result))
            case ast.If():
                self.conditional(node)
            case ast.While() | ast.For() | ast.AsyncFor():
                if isinstance(node, ast.While):
                    self.test(node.test)
                else:
                    self.loop_over(node.iter, node.target)
                self.intents.deciding = ()
                self.branches(node.body, node.orelse)
            case ast.With() | ast.AsyncWith():
                self.intents.deciding = ()  # A locked update loses nothing.
                for item in node.items:
                    entered = self.value(item.context_expr)
                    if item.optional_vars:
                        self.store(item.optional_vars, Value("", entered.origins))
                suppressing = [
                    item.context_expr for item in node.items if called_name(item.context_expr) == "suppress"
                ]
                self.protecting(node.body, _expects_errors(suppressing))
            case ast.Try() | ast.TryStar():
                self.protecting(node.body, _expects_errors(handler.type for handler in node.handlers))
                if node.handlers:  # A lookup that may fail is a test too.
                    self.intents.tested.update(
                        r.location for value in self.locals.values() for r in value.copies
                    )
                self.branches(node.orelse, *(handler.body for handler in node.handlers))
                self.block(node.finalbody)
            case ast.Match():
                self.intents.test(self.value(node.subject).origins)
                self.branches([], *(case.body for case in node.cases))
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                self.nested(node)
            case _:
                self.children(node)

    def assign(self, targets: list[ast.expr], source: ast.expr) -> None:
        pairs = [(target, source) for target in targets]
        match targets, source:
            case [ast.Tuple(elts=left)], ast.Tuple(elts=right) if len(left) == len(right):
                is_swap = all(isinstance(each, ast.Attribute | ast.Subscript) for each in (*left, *right))
                pairs = pairs if is_swap else list(zip(left, right, strict=True))
        values = {each: self.value(each) for each in dict.fromkeys(each for _, each in pairs)}
        for target, each in pairs:
            self.store(target, values[each])
            if isinstance(each, ast.Constant) and each.value is None:
                self.intents.mark(target, Tag.CLEARS)
            elif _is_empty_container(each):
                self.intents.mark(target, Tag.EMPTIES)
            if makes_container(each, self.variables) and getattr(target, "id", "") in self.locals:
                self.made_here.add(self.locals[vars(target)["id"]].spelling)

    def loop_over(self, iterable: ast.expr, target: ast.expr) -> None:
        value = self.value(iterable)
        self.intents.dereference(value)
        self.store(target, Value("", value.origins))

    def store(self, target: ast.expr, value: Value) -> None:
        match target:
            case ast.Name() if target in self.variables.shared:
                self.intents.write(target, target.id, value)
            case ast.Name():
                self.locals[target.id] = Value(self.new_spelling(target.id), value.origins, value.copies)
            case ast.Attribute():
                self.intents.write(target, f"{self.base(target.value).spelling}.{target.attr}", value)
                self.link(target.value, value.origins)
            case ast.Subscript():
                owner, key = self.base(target.value).spelling, self.value(target.slice)
                self.intents.store_item(target, owner, key, value)
                self.absorb(target.value, value.origins)
            case ast.Starred():
                self.store(target.value, value)
            case ast.Tuple() | ast.List():
                for each in target.elts:
                    self.store(each, Value("", value.origins))

    def absorb(self, container: ast.expr, origins: tuple[Read, ...]) -> None:
        """A new container derives from what is put into it."""
        if (
            isinstance(container, ast.Name)
            and (old := self.locals.get(container.id))
            and old.spelling in self.made_here
        ):
            self.locals[container.id] = Value(old.spelling, merged(old.origins, origins))

    def link(self, holder: ast.expr, origins: tuple[Read, ...]) -> None:
        """After `node.next = self.head`, the node derives from the head."""
        if isinstance(holder, ast.Name) and (old := self.locals.get(holder.id)) and not old.copies:
            self.locals[holder.id] = Value(old.spelling, merged(old.origins, origins))

    def test(self, node: ast.expr) -> Value:
        match node:
            case ast.UnaryOp(op=ast.Not()):
                return Value("", self.test(node.operand).origins)
            case ast.BoolOp():
                return self.either([self.test(each) for each in node.values])
        value = self.value(node)
        if isinstance(node, TESTABLE):
            size = Read("size", node, value.spelling, is_truth_test=True)
            value = Value(value.spelling, (*value.origins, size), value.copies)
        self.intents.test(value.origins)
        return value

    def either(self, values: list[Value]) -> Value:
        origins, copies = merged(*(v.origins for v in values)), merged(*(v.copies for v in values))
        return Value(self.new_spelling(""), origins, copies)

    def base(self, node: ast.expr) -> Value:
        """The object of an attribute, subscript or method."""
        value = self.value(node)
        self.intents.dereference(value)
        return value

    def children(self, node: ast.AST) -> Value:
        parts = [self.value(each) for each in ast.iter_child_nodes(node) if isinstance(each, ast.expr)]
        operator = type(getattr(node, "op", node)).__name__
        spelling = f"{operator}({','.join(part.spelling for part in parts)})"
        return Value(
            spelling if len(spelling) < 200 else self.new_spelling(""), merged(*(p.origins for p in parts))
        )

    def fetched(self, read: Read, *parts: Value) -> Value:
        return Value(read.location, merged(*(part.origins for part in parts), (read,)), (read,), read)

    def value(self, node: ast.expr) -> Value:
        match node:
            case ast.Constant():
                return Value(repr(node.value) if isinstance(node.value, str) else str(hash(node.value)))
            case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int(number))):
                return Value(f"-{hash(number)}")
            case ast.Name() if node in self.variables.shared:
                return self.fetched(Read("value", node, location=node.id))
            case ast.Name():
                local = self.locals.get(node.id) or Value(node.id)
                if len(local.copies) == 1 and isinstance(source := local.copies[0].node, ast.Attribute):
                    self.intents.tags.aliases[node] = source
                return local
            case ast.Attribute():
                owner = self.base(node.value)
                location = f"{owner.spelling}.{node.attr}"
                self.intents.require_attribute(node, location)
                if (name := f"@{node.attr}") in self.methods.returned:
                    owner = Value(owner.spelling, (*owner.origins, Read("call", node, owner.spelling, name)))
                return self.fetched(Read("value", node, owner.spelling, location=location), owner)
            case ast.Subscript():
                owner, key = self.base(node.value), self.value(node.slice)
                if not isinstance(node.slice, ast.Slice):
                    self.intents.require_item(node, owner.spelling, key, isinstance(node.ctx, ast.Del))
                return self.item(node, owner, key)
            case ast.Call():
                return self.call(node)
            case ast.Compare():
                return self.comparison(node)
            case ast.BoolOp():
                return self.either([*map(self.test, node.values[:-1]), self.value(node.values[-1])])
            case ast.UnaryOp(op=ast.Not()):
                return self.test(node)
            case ast.IfExp():
                self.test(node.test)
                return self.either([self.value(node.body), self.value(node.orelse)])
            case ast.NamedExpr():
                value = self.value(node.value)
                self.store(node.target, value)
                return self.locals.get(node.target.id, value)
            case ast.Lambda():
                self.nested(node)
                return Value(self.new_spelling(""))
            case ast.ListComp() | ast.SetComp() | ast.DictComp() | ast.GeneratorExp():
                return self.comprehension(node)
        return self.children(node)

    def item(self, node: ast.expr, owner: Value, key: Value, *others: Value) -> Value:
        read = Read("item", node, owner.spelling, key.spelling, f"{owner.spelling}[{key.spelling}]")
        return self.fetched(read, owner, key, *others)

    def comprehension(self, node: Comprehension) -> Value:
        outer, self.locals = self.locals, dict(self.locals)
        for generator in node.generators:
            self.loop_over(generator.iter, generator.target)
            for condition in generator.ifs:
                self.test(condition)
        origins = self.children(node).origins
        self.locals = outer
        return Value(self.new_spelling(""), origins)

    def comparison(self, node: ast.Compare) -> Value:
        parts = [self.value(each) for each in (node.left, *node.comparators)]
        origins = merged(*(part.origins for part in parts))
        if isinstance(node.ops[-1], ast.In | ast.NotIn):
            origins += (Read("member", node, parts[-1].view_of or parts[-1].spelling, parts[-2].spelling),)
        elif not isinstance(node.ops[-1], ast.Is | ast.IsNot):
            self.compared = merged(self.compared, *(part.copies for part in parts))
        for read in origins:
            if read.kind == "size":
                read.compared_with += tuple(part.spelling for part in parts)
        return Value(self.new_spelling(""), origins)

    def call(self, node: ast.Call) -> Value:
        name, receiver = called_name(node), None
        if isinstance(node.func, ast.Attribute):
            receiver = callee = self.base(node.func.value)
            location = f"{receiver.spelling}.{name}"
            self.intents.dereference(Value(location, read=Read("value", node, location=location)))
        else:
            callee = self.value(node.func)
            self.intents.dereference(callee)
        args = [self.value(each) for each in (*node.args, *(keyword.value for keyword in node.keywords))]
        given = merged(*(each.origins for each in args))
        spelling = f"{callee.spelling}.{name}({','.join(each.spelling for each in args)})"
        result = Value(
            spelling if len(spelling) < 200 else self.new_spelling(""), merged(callee.origins, given)
        )
        if not receiver and f"{name}()" in self.methods.returned:
            written, returned = self.methods.written[f"{name}()"], self.methods.returned
            related = (r for r in given if r.owner != MODULE or written & returned[r.key or ""])
            self.intents.pass_on(node, MODULE, tuple(related))
            return Value(result.spelling, (*result.origins, Read("call", node, MODULE, f"{name}()")))
        self.intents.pass_on(node, receiver.spelling if receiver else None, given)
        if args and (special := self.function_call(node, name, args, result)):
            return special
        if receiver and isinstance(node.func, ast.Attribute):
            self.absorb(node.func.value, given)
            return self.method_call(node, name, receiver, args, result)
        return result

    def function_call(self, node: ast.Call, name: str, args: list[Value], result: Value) -> Value | None:
        owner = args[0].view_of or args[0].spelling
        kind: ReadKind
        if name == "_count_elements":  # the C loop of `Counter.update`
            self.intents.mark(node, Tag.UPDATES)
        if name in NEED_AN_ITEM and (len(args) == 1 or name == "heapreplace"):
            self.intents.require_item(node, owner, None, NEED_AN_ITEM[name])
        name = "setattr" if name == "__setattr__" and len(args) == 3 else name
        if name in ("getattr", "hasattr", "setattr", "delattr") and len(args) > 1:
            attribute = args[1].spelling.strip("'")
            location = f"{owner}.{attribute}"
            if name == "setattr":
                self.intents.write(node, location, args[-1])
                return result
            if name != "hasattr" and len(args) == 2:
                self.intents.require_attribute(node, location)
            kind = "member" if name == "hasattr" else "value"
            return self.fetched(Read(kind, node, owner, attribute, location), result)
        if name in ("len", "bool") or (name in SNAPSHOTS and len(node.args) == 1):
            kind = "snapshot" if name in SNAPSHOTS else "size"
            return Value(result.spelling, (*result.origins, Read(kind, node, owner)))
        return None

    def method_call(
        self, node: ast.Call, name: str, receiver: Value, args: list[Value], result: Value
    ) -> Value:
        owner, key = receiver.spelling, args[0] if args else None
        for attribute in self.methods.required.get(name, ()):
            self.intents.require_item(node, f"{owner}.{attribute}", key, removes=False)
        if name in ("move_to_end", "index") or (name in REMOVING_METHODS and len(args) <= 1):
            self.intents.require_item(node, owner, None if node.keywords else key, name in REMOVING_METHODS)
        elif name in CHANGING_METHODS or name == "pop":
            self.intents.change(owner, None)
        if name in ADDING_METHODS:
            self.intents.change_in_place(receiver)
        if name == "clear":
            self.intents.clear(node, owner, merged(*(each.origins for each in self.locals.values())))
        elif name == "acquire":
            self.intents.deciding = ()
        if key and name in ("get", "pop", "setdefault"):
            return self.item(node, receiver, key, result)
        if name in VIEWS:
            return Value(result.spelling, result.origins, view_of=owner)
        if name in REMOVING_METHODS:
            return result
        kind: ReadKind = "index" if name == "index" else "snapshot" if name == "copy" else "call"
        return Value(result.spelling, (*result.origins, Read(kind, node, owner, name)))


def find_tags(tree: ast.Module, variables: Variables) -> Tags:
    tags = Tags()
    _Flow(variables, tags, summarize(tree)).block(tree.body)
    return tags
