"""Tests and updates that are spread over small functions, or that write a whole container back."""

from types import SimpleNamespace

from running import in_turn

JOBS = {}


def is_known(name):
    return name in JOBS  # race


def load(name):
    return JOBS[name]  # race


def save(name, value):
    JOBS[name] = value  # race


class Registry:
    def __init__(self):
        self.items = {"a": 1}

    @property
    def empty(self):
        return not self.items  # race

    def has(self, key):
        return key in self.items  # race

    def drop(self, key):
        del self.items[key]  # race

    def discard(self, key):
        if self.has(key):
            self.drop(key)

    def take(self):
        if not self.empty:
            self.items.popitem()  # race


def test_one_method_guards_another():
    registry = Registry()
    in_turn(lambda: registry.discard("a"), lambda: registry.discard("a"))


def test_property_as_guard():
    registry = Registry()
    in_turn(registry.take, registry.take)


def test_function_as_guard():
    JOBS["a"] = 1

    def cancel():
        if is_known("a"):
            del JOBS["a"]  # race

    in_turn(cancel, cancel)


def test_functions_as_getter_and_setter():
    JOBS["a"] = 1

    def bump():
        save("a", load("a") + 1)

    in_turn(bump, bump)


def test_update_that_the_second_thread_is_refused():
    pool = SimpleNamespace(free=5)

    def take():
        if pool.free < 3:  # race
            return
        pool.free -= 3  # race

    in_turn(take, take)


def test_numbered_by_size():
    ids = {}

    def intern(name):
        ids[name] = len(ids)  # race

    in_turn(lambda: intern("a"), lambda: intern("b"))


def test_update_by_keyword():
    stats = {"n": 0}

    def bump():
        stats.update(n=stats["n"] + 1)  # race

    in_turn(bump, bump)


def test_linked_node():
    stack = SimpleNamespace(head=None)

    def push():
        node = SimpleNamespace()
        node.next = stack.head  # race
        stack.head = node  # race

    in_turn(push, push)


def test_trimmed_through_a_slice(both_orders):
    history = [1, 2, 3]

    def trim():
        history[:] = history[-2:]  # race

    both_orders(trim, lambda: history.append(4))  # race


def test_copied_and_then_cleared(both_orders):
    buffer = [1]

    def flush():
        batch = list(buffer)  # race
        buffer.clear()  # race
        return batch

    both_orders(flush, lambda: buffer.append(2))  # race


def test_trimmed_into_a_new_list(both_orders):
    log = SimpleNamespace(lines=[1, 2, 3])

    def trim():
        log.lines = log.lines[-2:]  # race

    both_orders(trim, lambda: log.lines.append(4))  # race


def test_getter_and_setter_behind_a_librarys_decorator():
    checked = eval("lambda function: lambda *arguments: function(*arguments)")  # not instrumented

    class Gauge:
        level = 0

        @checked
        def get(self):
            return self.level  # race

        @checked
        def set(self, level):
            self.level = level  # race

    gauge = Gauge()
    in_turn(*[lambda: gauge.set(gauge.get() + 1)] * 2)


def test_a_setter_is_given_the_attribute_that_it_writes():
    class Gauge:
        level = 0

        def set(self, level):
            self.level = level  # race

    gauge = Gauge()
    in_turn(*[lambda: gauge.set(gauge.level + 1)] * 2)  # race
