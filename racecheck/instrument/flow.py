"""Follows values through each function in one pass, so that `intents.py` can tag its accesses."""

from __future__ import annotations

import ast
from collections.abc import Iterable
from dataclasses import replace
from itertools import count

from racecheck.findings.touches import Tag
from racecheck.instrument.escapes import DISPLAYS, makes_container
from racecheck.instrument.intents import MODULE, Intents, Read, ReadKind, Tags, Value, item_location, merged
from racecheck.instrument.names import CHANGING_METHODS, CONTAINER_TYPES, REMOVING_METHODS, VIEWS
from racecheck.instrument.nodes import children, explains_failed_assert
from racecheck.instrument.operators import may_change_in_place, operands_read
from racecheck.instrument.scopes import Comprehension, Function, Variables, parameters
from racecheck.instrument.summaries import Summaries, summarize

EXPECTED_ERRORS = {"AttributeError", "IndexError", "KeyError", "LookupError", "StopIteration", "ValueError"}
SNAPSHOTS = {"list", "tuple", "set", "dict", "sorted", "min", "max", "iter", "choice"}
COPIES = {"copy", "deepcopy", "deque", "OrderedDict", "frozenset", "bytearray", "bytes"}
SUMMARIES = {"sum", "any", "all", "join", "dumps"}
COPYING_METHODS = {"copy", "union", "intersection", "difference", "symmetric_difference"}
ADAPTERS = {"filter", "map", "reversed", "enumerate"}  # of their last argument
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
    return isinstance(node, (ast.List, ast.Tuple, ast.Dict)) and not any(
        map(_is_expression, ast.iter_child_nodes(node))
    )


def _is_expression(node: ast.AST) -> bool:
    return isinstance(node, ast.expr)


def _names(nodes: list[ast.expr]) -> set[str]:
    return {each.id for each in nodes if isinstance(each, ast.Name)}


def _leaves(body: list[ast.stmt]) -> bool:
    return isinstance(body[-1], (ast.Return, ast.Raise, ast.Continue, ast.Break))


def _is_full_slice(node: ast.expr) -> bool:
    return isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Slice) and not children(node.slice)


def _computes_from_whole(target: ast.expr, value: ast.expr) -> bool:
    """As `weights[:] = weights * 0.9` does, which only an array can."""
    if not isinstance(target, ast.Subscript) or ast.unparse(target.slice).strip("(:, .)"):
        return False
    users = (each for each in ast.walk(value) if isinstance(each, (ast.BinOp, ast.UnaryOp, ast.Call)))
    return any(ast.dump(part) == ast.dump(target.value) for each in users for part in children(each))


def _read_whole(node: ast.expr, value: Value) -> Value:
    read = Read("whole", node, value.names[0], fetched_from=value.names)
    return Value(
        value.spelling, (*value.origins, read), value.copies, value.read, value.view_of, value.missing
    )


class _Flow:
    def __init__(self, variables: Variables, tags: Tags, methods: Summaries) -> None:
        self.methods = methods
        self.variables = variables
        self.intents = Intents(tags, methods.returned)
        self.locals: dict[str, Value] = {}
        self.made_here: set[str] = set()  # spellings of new containers
        self.compared: tuple[Read, ...] = ()  # in the latest condition
        self.attempted: set[str] = set()  # the locations read in the latest `try` that expects an error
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

    def branches(self, *bodies: list[ast.stmt], test: Value | None = None) -> None:
        """The first is taken if `test` is true, and the others if it is false."""
        before, branch = self.locals, self.intents.branch
        ends, stores = [], []
        for body in bodies:
            self.locals, self.intents.branch = dict(before), branch.copy()
            if test:
                self.intents.branch.follow(test, body is bodies[0])
            self.block(body)
            if not (body and isinstance(body[-1], (ast.Return, ast.Raise))):
                ends.append(self.locals)
                stores += [each for group in self.intents.branch.guards.values() for each in group]
        self.locals, self.intents.branch = dict(before), branch
        for each in stores:
            if each.kind == "store":
                branch.guard_with(each)
        for name in {name for end in ends for name in end if end[name] is not before.get(name)}:
            values = [end[name] for end in ends if name in end]
            origins, copies = merged(*(v.origins for v in values)), merged(*(v.copies for v in values))
            same = len({value.spelling for value in values}) == 1
            self.locals[name] = Value(
                values[0].spelling if same else self.new_spelling(name), origins, copies
            )

    def conditional(self, node: ast.If) -> None:
        self.compared = ()
        test = self.test(node.test)
        if not explains_failed_assert(node):
            compared = self.intents.deciding = self.compared
            self.branches(node.body, node.orelse, test=test)
            self.intents.deciding = compared if _leaves(node.body) else ()
            if _leaves(node.body):
                self.intents.branch.follow(test, False)

    def attempt(self, node: ast.Try | ast.TryStar) -> None:
        self.attempted = attempted = set[str]()
        self.protecting(node.body, _expects_errors(handler.type for handler in node.handlers))
        if node.handlers:  # A lookup that may fail is a test too.
            self.intents.tested.update(r.location for value in self.locals.values() for r in value.copies)
        lookup = Value("", missing=tuple((False, location) for location in attempted))
        self.branches(node.orelse, *(handler.body for handler in node.handlers), test=lookup)
        if _leaves(node.orelse or node.body):
            self.intents.branch.follow(lookup, False)
        self.block(node.finalbody)

    def enter(self, node: ast.With | ast.AsyncWith) -> None:
        self.intents.deciding = ()  # A locked update loses nothing.
        branch = self.intents.branch
        outside, branch.conditions, branch.locked = (branch.conditions, branch.locked), (), True
        for item in node.items:
            entered = self.value(item.context_expr)
            if item.optional_vars:
                self.store(item.optional_vars, Value("", entered.origins))
        suppressing = [
            item.context_expr for item in node.items if called_name(item.context_expr) == "suppress"
        ]
        self.protecting(node.body, _expects_errors(suppressing))
        branch.conditions, branch.locked = outside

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
                if may_change_in_place(node) and isinstance(node.value, DISPLAYS):
                    self.intents.change_in_place(node.target, old)
                self.store(node.target, Value("", merged(old.origins, change.origins)))
                if not isinstance(node.target, ast.Name):
                    self.intents.mark(node.target, Tag.FEEDS | Tag.UPDATES)
                elif may_change_in_place(node):  # Its hooks see whether it is a container.
                    self.intents.mark(node.target, Tag.CHANGES)
            case ast.Delete():
                for target in node.targets:
                    self.value(target)
            case ast.Expr(value=ast.Call() as call):
                self.intents.finish(call)
                self.call(call)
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
                self.enter(node)
            case ast.Try() | ast.TryStar():
                self.attempt(node)
            case ast.Match():
                self.intents.test(self.value(node.subject).origins)
                self.branches([], *(case.body for case in node.cases))
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                self.nested(node)
            case _:
                self.children(node)

    def assign(self, targets: list[ast.expr], source: ast.expr) -> None:
        if isinstance(source, ast.Constant) and self.variables.are_private(targets):  # as after each assert
            self.locals.update((name, Value(self.new_spelling(name))) for name in sorted(_names(targets)))
            return
        pairs = [(target, source) for target in targets]
        match targets, source:
            case [ast.Tuple(elts=left)], ast.Tuple(elts=right) if len(left) == len(right):
                is_swap = all(isinstance(each, (ast.Attribute, ast.Subscript)) for each in (*left, *right))
                pairs = pairs if is_swap else list(zip(left, right, strict=True))
        values = {each: self.value(each) for each in dict.fromkeys(each for _, each in pairs)}
        for target, each in pairs:
            if _is_empty_container(each) and not _is_full_slice(target):
                self.reset(target)
            self.store(target, values[each])
            if _computes_from_whole(target, each):
                self.intents.mark(target, Tag.UPDATES)
            if isinstance(each, ast.Constant) and each.value is None:
                self.intents.mark(target, Tag.CLEARS)
            elif _is_empty_container(each) and target not in self.intents.branch.filled.values():
                self.intents.mark(target, Tag.EMPTIES)
                if isinstance(target, ast.Subscript) and _is_full_slice(target):
                    self.clear(target, self.value(target.value))
            if makes_container(each, self.variables) and getattr(target, "id", "") in self.locals:
                self.made_here.add(self.locals[vars(target)["id"]].spelling)
        filled = self.intents.branch.filled
        for fill in set(targets).intersection(filled.values()):  # view = self._view = View()
            filled.update((self.locals[name].spelling, fill) for name in _names(targets) & self.locals.keys())

    def reset(self, target: ast.expr) -> None:
        """`batch = list(self.log)` and then `self.log = []` is a rebuild too."""
        if isinstance(target, ast.Attribute) and isinstance(target.value, ast.Name):
            kept = merged(*(each.origins for each in self.locals.values()))
            self.intents.replace_copied(target, f"{self.value(target.value).spelling}.{target.attr}", kept)

    def clear(self, node: ast.AST, container: Value) -> None:
        self.intents.clear(node, container.spelling, merged(*(each.origins for each in self.locals.values())))

    def loop_over(self, iterable: ast.expr, target: ast.expr) -> Value:
        value = self.value(iterable)
        self.intents.dereference(value)
        self.store(target, Value("", value.origins))
        return value

    def store(self, target: ast.expr, value: Value) -> None:
        match target:
            case ast.Name() if target in self.variables.shared:
                self.intents.finish(target)
                self.intents.write(target, target.id, value)
            case ast.Name():
                self.locals[target.id] = Value(self.new_spelling(target.id), value.origins, value.copies)
            case ast.Attribute():
                owner = self.base(target.value)
                self.intents.finish(target, owner)
                self.intents.write(target, f"{owner.spelling}.{target.attr}", value)
                self.link(target.value, value.origins)
            case ast.Subscript():
                owner, key = self.base(target.value), self.value(target.slice)
                self.intents.change_in_place(target, owner)
                self.intents.store_item(target, owner.spelling, key, value)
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
                inner = self.test(node.operand)
                return Value("", inner.origins, missing=tuple((not when, at) for when, at in inner.missing))
            case ast.BoolOp():
                return self.either([self.test(each) for each in node.values])
        value = self.value(node)
        if isinstance(node, TESTABLE):
            size = Read("size", node, value.spelling, is_truth_test=True)
            value = Value(value.spelling, (*value.origins, size), value.copies, missing=value.missing)
        if value.copies and not value.missing:
            value = replace(value, missing=tuple((False, read.location) for read in value.copies))
        self.intents.test(value.origins)
        return value

    def either(self, values: list[Value]) -> Value:
        origins, copies = merged(*(v.origins for v in values)), merged(*(v.copies for v in values))
        missing = tuple(each for value in values for each in value.missing)
        return Value(self.new_spelling(""), origins, copies, missing=missing)

    def base(self, node: ast.expr) -> Value:
        """The object of an attribute, subscript or method."""
        value = self.value(node)
        self.intents.dereference(value)
        return value

    def operands(self, node: ast.AST, parts: list[ast.expr]) -> list[Value]:
        match node:
            case ast.BinOp() | ast.Compare():
                whole = operands_read(node)
            case ast.Dict():
                whole = [value for key, value in zip(node.keys, node.values, strict=True) if not key]
            case _:
                whole = parts if isinstance(node, ast.Starred) else []
        return [_read_whole(each, self.value(each)) if each in whole else self.value(each) for each in parts]

    def children(self, node: ast.AST) -> Value:
        parts = self.operands(node, [each for each in children(node) if isinstance(each, ast.expr)])
        operator = type(getattr(node, "op", node)).__name__
        spelling = f"{operator}({','.join(part.spelling for part in parts)})"
        return Value(
            spelling if len(spelling) < 200 else self.new_spelling(""), merged(*(p.origins for p in parts))
        )

    def fetched(self, read: Read, *parts: Value) -> Value:
        if self.intents.protected:
            self.attempted.add(read.location)
        return Value(read.location, merged(*(part.origins for part in parts), (read,)), (read,), read)

    def value(self, node: ast.expr) -> Value:
        match node:
            case ast.Constant():
                return Value(repr(node.value) if isinstance(node.value, str) else str(hash(node.value)))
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
                if isinstance(node.ctx, ast.Del):
                    self.intents.change_in_place(node, owner)
                    self.intents.remove(node, owner.spelling, key.spelling)
                    if _is_full_slice(node):
                        self.clear(node, owner)
                return self.item(node, owner, key)
            case ast.Call():
                return self.call(node)
            case ast.Compare():
                return self.comparison(node)
            case ast.BoolOp():
                return self.either([*map(self.test, node.values[:-1]), self.value(node.values[-1])])
            case ast.UnaryOp(op=ast.Not()):
                return self.test(node)
            case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int(number))):
                return Value(f"-{hash(number)}")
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
        location = item_location(owner.spelling, key.spelling)
        read = Read("item", node, owner.spelling, key.spelling, location, fetched_from=owner.names)
        return self.fetched(read, owner, key, *others)

    def comprehension(self, node: Comprehension) -> Value:
        outer, self.locals = self.locals, dict(self.locals)
        sources = []
        for generator in node.generators:
            sources.append(_read_whole(generator.iter, self.loop_over(generator.iter, generator.target)))
            for condition in generator.ifs:
                self.test(condition)
        origins = merged(self.children(node).origins, *(each.origins for each in sources))
        self.locals = outer
        return Value(self.new_spelling(""), origins)

    def comparison(self, node: ast.Compare) -> Value:
        parts = self.operands(node, [node.left, *node.comparators])
        op, right = node.ops[-1], node.comparators[-1]
        origins, subjects = merged(*(part.origins for part in parts)), []
        if isinstance(op, (ast.In, ast.NotIn)):
            owner, key = parts[-1].view_of or parts[-1].spelling, parts[-2].spelling
            origins, subjects = (*origins, Read("member", node, owner, key)), [item_location(owner, key)]
        elif getattr(right, "value", "") is None or (
            isinstance(op, (ast.Is, ast.IsNot)) and not _names([right]) & self.locals.keys()  # a sentinel
        ):
            subjects = [read.location for read in parts[0].copies]
        if not isinstance(op, (ast.In, ast.NotIn, ast.Is, ast.IsNot)):
            self.compared = merged(self.compared, *(part.copies for part in parts))
        for read in origins:
            if read.kind == "size":
                read.compared_with += tuple(part.spelling for part in parts)
        missing = tuple((isinstance(op, (ast.Is, ast.Eq, ast.NotIn)), each) for each in subjects)
        return Value(self.new_spelling(""), origins, missing=missing)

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
                self.intents.finish(node, args[0])
                self.intents.write(node, location, args[-1])
                return result
            if name != "hasattr" and len(args) == 2:
                self.intents.require_attribute(node, location)
            kind = "member" if name == "hasattr" else "value"
            return self.fetched(Read(kind, node, owner, attribute, location), result)
        if name in ("len", "bool") or (name in SNAPSHOTS | COPIES | SUMMARIES and len(node.args) == 1):
            kind = "size" if name in ("len", "bool") else "snapshot"
            return Value(
                result.spelling, (*result.origins, Read(kind, node, owner, fetched_from=args[0].names))
            )
        if isinstance(node.func, ast.Name) and name == "vars":
            return Value(f"{owner}.__dict__", result.origins)
        if isinstance(node.func, ast.Name) and name in ADAPTERS:
            return replace(result, view_of=args[-1].names[0])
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
        if name in CHANGING_METHODS or name in REMOVING_METHODS or name in ("sort", "reverse"):
            self.intents.change_in_place(node, receiver)
        if key and name in ("pop", "discard", "remove"):
            self.intents.remove(node, owner, key.spelling)
        elif key and name == "setdefault":
            self.intents.insert(node, owner, key.spelling)
        elif name == "clear":
            self.clear(node, receiver)
        elif name == "acquire":
            self.intents.deciding = self.intents.branch.conditions = ()
            self.intents.branch.locked = True
        if key and name in ("get", "pop", "setdefault"):
            return self.item(node, receiver, key, result)
        if name in VIEWS:
            return Value(result.spelling, result.origins, view_of=owner)
        if name in REMOVING_METHODS:
            return result
        kind: ReadKind = "index" if name == "index" else "snapshot" if name in COPYING_METHODS else "call"
        return Value(
            result.spelling, (*result.origins, Read(kind, node, owner, name, fetched_from=receiver.names))
        )


def find_tags(tree: ast.Module, variables: Variables) -> Tags:
    tags = Tags()
    _Flow(variables, tags, summarize(tree)).block(tree.body)
    return tags
