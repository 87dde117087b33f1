"""State objects that `racecheck.check_state` must accept."""

import copy
import queue
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from threading import Condition, Lock

from racecheck import Atomic, RWLock, SyncMap


class LockedPorts:
    """One lock covers every operation, and a clone shares nothing mutable."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._taken: set[int] = set()

    def reserve(self, port: int) -> bool:
        with self._lock:
            free = port not in self._taken
            self._taken.add(port)
            return free

    def release(self, port: int) -> None:
        with self._lock:
            self._taken.remove(port)  # KeyError for a free port is part of its behaviour

    def clone(self) -> "LockedPorts":
        twin = LockedPorts()
        with self._lock:
            twin._taken = set(self._taken)
        return twin


class CopyOnWrite:
    """Readers take no lock: writers swap in a whole new immutable value."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._devices: frozenset[str] = frozenset()

    def ignore(self, device: str) -> None:
        with self._lock:
            self._devices = self._devices | {device}

    def is_ignored(self, device: str) -> bool:
        return device in self._devices


class NeverChanges:
    """Nothing writes it after construction, so a clone may be the object itself."""

    def __init__(self) -> None:
        self._requests = {"cpu": 500, "memory": 1 << 30}

    def request(self, resource: str) -> int:
        return self._requests.get(resource, 0)

    def clone(self) -> "NeverChanges":
        return self


class Stack:
    """Treiber's lock-free stack."""

    def __init__(self):
        self._top = Atomic(None)

    def push(self, item: int) -> None:
        while True:
            top = self._top.load()
            if self._top.compare_and_swap(top, (item, top)):
                return

    def pop(self) -> int | None:
        while top := self._top.load():
            if self._top.compare_and_swap(top, top[1]):
                return top[0]
        return None


class SpinLocked:
    """A lock made of compare-and-swap."""

    def __init__(self):
        self._busy, self._count = Atomic(False), 0

    def next(self) -> int:
        while not self._busy.compare_and_swap(False, True):
            pass
        self._count += 1
        count = self._count
        self._busy.store(False)
        return count


class Registry:
    """Each method is one call of a SyncMap."""

    def __init__(self):
        self._owners = SyncMap()

    def claim(self, key: str, owner: int) -> int:
        return self._owners.load_or_store(key, owner)[0]

    def release(self, key: str) -> int | None:
        return self._owners.load_and_delete(key)


class Table:
    """Readers share an RWLock, and every result is a copy."""

    def __init__(self):
        self._lock, self._rows = RWLock(), {}

    def put(self, key: str, values: list[int]) -> None:
        with self._lock.write():
            self._rows[key] = [*values]

    def append(self, key: str, value: int) -> None:
        with self._lock.write():
            self._rows[key].append(value)

    def rows(self) -> dict[str, list[int]]:
        with self._lock.read():
            return copy.deepcopy(self._rows)

    def __iter__(self) -> Iterator[str]:
        with self._lock.read():
            keys = [*self._rows]
        yield from keys

    def clone(self):
        twin = Table()
        twin._rows = self.rows()
        return twin


class Buffer:
    """Both ends block."""

    def __init__(self):
        self._changed, self._items = Condition(), []

    def put(self, item: int) -> None:
        with self._changed:
            self._changed.wait_for(lambda: len(self._items) < 2)
            self._items.append(item)
            self._changed.notify_all()

    def take(self, timeout: float | None = None) -> int | None:
        with self._changed:
            if not self._changed.wait_for(lambda: self._items, timeout):
                return None
            self._changed.notify_all()
            return self._items.pop(0)


class Mailbox:
    """It blocks in the standard library's queues."""

    def __init__(self):
        self._letters, self._receipts = queue.Queue(2), queue.SimpleQueue()

    def send(self, letter: str) -> None:
        self._letters.put(letter)

    def receive(self) -> str:
        return self._letters.get()

    def sign(self) -> None:
        self._receipts.put(1)

    def await_receipt(self) -> int:
        return self._receipts.get()


class Mutex:
    """Blocking on a plain lock is its purpose."""

    def __init__(self):
        self._lock = Lock()

    def acquire(self) -> None:
        self._lock.acquire()

    def release(self) -> None:
        self._lock.release()


class Polls:
    """It waits by sleeping."""

    def __init__(self):
        self._ready = False

    def finish(self) -> None:
        self._ready = True

    def wait(self) -> None:
        while not self._ready:
            time.sleep(0.001)


class Meeting:
    """No call can return alone."""

    def __init__(self):
        self._barrier = threading.Barrier(2)

    def meet(self) -> None:
        self._barrier.wait()


class PerThread:
    """Each thread has its own count."""

    def __init__(self):
        self._local = threading.local()

    def next(self) -> int:
        self._local.count = getattr(self._local, "count", 0) + 1
        return self._local.count


class Job:
    def __init__(self, name: str):
        self.name = name


class Ticket:
    def __init__(self, number):
        self.number, self.issued = number, time.monotonic()


class Jobs:
    """Arguments and results without `==`."""

    def __init__(self):
        self._lock, self._jobs, self._issued = Lock(), set(), 0

    def add(self, job: Job) -> Ticket:
        with self._lock:
            self._jobs.add(job)
            self._issued += 1
            return Ticket(self._issued)

    def remove(self, job: Job) -> None:
        with self._lock:
            self._jobs.remove(job)

    def jobs(self) -> list[Job]:
        with self._lock:
            return [*self._jobs]


@dataclass
class Gauge:
    """A dataclass with public fields, a setter and a method that returns the object."""

    level: float = 0.0
    _lock: object = field(default_factory=Lock, compare=False)

    @property
    def percent(self) -> float:
        with self._lock:
            return self.level * 100

    @percent.setter
    def percent(self, value: float) -> None:
        with self._lock:
            self.level = value / 100

    def add(self, *amounts: float) -> "Gauge":
        with self._lock:
            self.level += sum(amounts)
        return self


class Cache:
    """A least-recently-used cache under one lock."""

    def __init__(self):
        self._lock, self._entries = threading.RLock(), OrderedDict()

    def get(self, key: str, make: Callable[[], int]) -> int:
        with self._lock:
            if key not in self._entries:
                self._entries[key] = make()
            self._entries.move_to_end(key)
            if len(self._entries) > 3:
                self._entries.popitem(last=False)
            return self._entries[key]

    def keys(self) -> Iterator[str]:
        with self._lock:
            return iter([*self._entries])


class SwapsItsDict:
    """Copy on write with a real dict, which a clone may share because nothing changes it."""

    def __init__(self):
        self._lock, self._routes = Lock(), {}

    def route(self, path: str, port: int) -> None:
        with self._lock:
            routes = dict(self._routes)
            routes[path] = port
            self._routes = routes

    def routes(self) -> dict[str, int]:
        return self._routes

    def total(self) -> int:
        return sum(port for port in self._routes.values())

    def clone(self):
        twin = SwapsItsDict()
        twin._routes = self._routes
        return twin


class ChecksTwice:
    """Double-checked locking."""

    def __init__(self):
        self._lock, self._jobs = Lock(), {}

    def job(self, name: str) -> Job:
        if name not in self._jobs:
            with self._lock:
                if name not in self._jobs:
                    self._jobs[name] = Job(name)
        return self._jobs[name]


class OrderedBank:
    """Locks are always taken in the order of their names."""

    def __init__(self):
        self._locks = {name: Lock() for name in ("alice", "bob", "carol")}
        self._money = dict.fromkeys(self._locks, 10)

    def transfer(self, source: str, target: str, amount: int) -> None:
        if source != target:
            with self._locks[min(source, target)], self._locks[max(source, target)]:
                self._money[source] -= amount
                self._money[target] += amount

    def balance(self, name: str) -> int:
        with self._locks[name]:
            return self._money[name]


class FreePorts:
    """A copy of a set pops in another order than its source, and a public field holds the time."""

    def __init__(self):
        self._lock, self._free, self.changed_at = Lock(), set(), 0.0

    def give(self, ports: list[int]) -> None:
        with self._lock:
            self._free.update(ports)
            self.changed_at = time.time()

    def take(self) -> int:
        with self._lock:
            return self._free.pop()

    def clone(self):
        twin = FreePorts()
        with self._lock:
            twin._free, twin.changed_at = set(self._free), self.changed_at
        return twin
