"""State objects that `check_state` must reject. Each docstring names the fault."""

import enum
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from threading import Condition, Lock, RLock
from typing import Literal

from racecheck import Atomic, RWLock, SyncMap


class UnlockedTally:
    """Two calls of `add` can lose one update."""

    def __init__(self) -> None:
        self._count = 0

    def add(self) -> None:
        self._count += 1

    def count(self) -> int:
        return self._count


class SplitReservation:
    """Every access is locked, but the check and the claim are two critical sections."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._taken: set[int] = set()

    def reserve(self, port: int) -> bool:
        with self._lock:
            if port in self._taken:
                return False
        with self._lock:
            self._taken.add(port)
        return True


class ShallowClone:
    """A clone shares the inner sets with its source."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._pods: dict[str, set[str]] = {}

    def add(self, zone: str, pod: str) -> None:
        with self._lock:
            self._pods.setdefault(zone, set()).add(pod)

    def size(self, zone: str) -> int:
        with self._lock:
            return len(self._pods.get(zone, ()))

    def clone(self) -> "ShallowClone":
        twin = ShallowClone()
        with self._lock:
            twin._pods = dict(self._pods)
        return twin


class UnlockedReader:
    """`total` iterates the dict while `put` may grow it."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._scores: dict[str, int] = {}

    def put(self, node: str, score: int) -> None:
        with self._lock:
            self._scores[node] = score

    def total(self) -> int:
        total = 0
        for score in self._scores.values():
            total += score
        return total


class Locked:
    def __init__(self):
        self._lock = Lock()


class Bank:
    """Opposite transfers take the two locks in opposite orders."""

    def __init__(self):
        self._locks = {name: Lock() for name in ("alice", "bob", "carol")}
        self._money = dict.fromkeys(self._locks, 10)

    def transfer(self, source: str, target: str, amount: int) -> None:
        if source != target:
            with self._locks[source], self._locks[target]:
                self._money[source] -= amount
                self._money[target] += amount


class Philosophers:
    """It takes all three to close the ring."""

    def __init__(self):
        self._forks = [Lock() for _ in range(3)]

    def eat(self, seat: int) -> None:
        with self._forks[seat % 3], self._forks[(seat + 1) % 3]:
            pass


class ThreeLocks:
    """Three methods make a cycle of locks."""

    def __init__(self):
        self._a, self._b, self._c = Lock(), Lock(), Lock()

    def ab(self) -> None:
        with self._a, self._b:
            pass

    def bc(self) -> None:
        with self._b, self._c:
            pass

    def ca(self) -> None:
        with self._c, self._a:
            pass


class Account(Locked):
    """Two accounts that pay each other deadlock."""

    def pay(self, other: "Account") -> None:
        with self._lock, other._lock:
            pass


class RelocksOnOnePort(Locked):
    """One port takes the lock twice."""

    def open(self, port: int) -> None:
        with self._lock:
            if port == 8080:
                self.log()

    def log(self) -> None:
        with self._lock:
            pass


class LeaksItsLock:
    """An exception leaves the lock held, which only another thread notices."""

    def __init__(self):
        self._lock, self._items = RLock(), []

    def pop(self) -> int:
        self._lock.acquire()
        item = self._items.pop()
        self._lock.release()
        return item


class ReadsTwice:
    """A writer can come between two read locks."""

    def __init__(self):
        self._lock, self._value = RWLock(), 0

    def get(self) -> int:
        with self._lock.read():
            return self._value

    def double(self) -> int:
        with self._lock.read():
            return 2 * self.get()

    def set(self, value: int) -> None:
        with self._lock.write():
            self._value = value


class WritesUnderReadLock:
    """Readers count their hits."""

    def __init__(self):
        self._lock, self._hits = RWLock(), 0

    def hit(self) -> None:
        with self._lock.read():
            self._hits += 1


class LoadThenStore:
    """Each step is atomic, and the pair is not."""

    def __init__(self):
        self._value = Atomic(0)

    def next(self) -> int:
        value = self._value.load() + 1
        self._value.store(value)
        return value


class SyncMapCheckThenStore:
    """Two callers both think that they were first."""

    def __init__(self):
        self._owners = SyncMap()

    def claim(self, key: str, owner: int) -> int:
        if (found := self._owners.load(key)) is not None:
            return found
        self._owners.store(key, owner)
        return owner


class OverfillsAtSixteen(Locked):
    """The capacity is checked in another critical section than the insertion."""

    def __init__(self):
        super().__init__()
        self._keys = set()

    def add(self, key: str) -> bool:
        with self._lock:
            if len(self._keys) >= 16:
                return False
        with self._lock:
            self._keys.add(key)
            return True


class TornSum:
    """A total can see the later of two additions without the earlier."""

    def __init__(self):
        self._left, self._right = Atomic(0), Atomic(0)

    def add_left(self) -> None:
        self._left.add(1)

    def add_right(self) -> None:
        self._right.add(10)

    def total(self) -> int:
        return self._left.load() + self._right.load()


class WaitsWithIf:
    """Another taker can come between the signal and the wake."""

    def __init__(self):
        self._ready, self._items = Condition(), []

    def put(self, item: int) -> None:
        with self._ready:
            self._items.append(item)
            self._ready.notify_all()

    def take(self) -> int:
        with self._ready:
            if not self._items:
                self._ready.wait()
            return self._items.pop(0)


class WakesOnlyOne:
    """Opening the gate leaves the second waiter asleep."""

    def __init__(self):
        self._changed, self._open = Condition(), False

    def open(self) -> None:
        with self._changed:
            self._open = True
            self._changed.notify()

    def enter(self) -> None:
        with self._changed:
            while not self._open:
                self._changed.wait()


class WaitsUnderALock(Locked):
    """The waiter keeps the lock that the signaller needs."""

    def __init__(self):
        super().__init__()
        self._done = threading.Event()

    def wait(self) -> None:
        with self._lock:
            self._done.wait()

    def finish(self) -> None:
        with self._lock:
            self._done.set()


class HandsOutItsList(Locked):
    """The caller loops over the list after the lock is released."""

    def __init__(self):
        super().__init__()
        self._names = []

    def add(self, name: str) -> None:
        with self._lock:
            self._names.append(name)

    def names(self) -> list[str]:
        with self._lock:
            return self._names


class YieldsUnlocked(HandsOutItsList):
    """A generator walks the list without the lock."""

    def names(self) -> Iterator[str]:
        yield from self._names


class Connection:
    pass


class TwoConnections:
    """A lazy fill that hands different objects to its first two callers."""

    def __init__(self):
        self._connection = None

    @property
    def connection(self) -> Connection:
        if self._connection is None:
            self._connection = Connection()
        return self._connection


@dataclass
class TornRange:
    """A property reads two fields without the lock."""

    low: int = 0
    high: int = 0
    _lock: object = field(default_factory=Lock)

    def shift(self, by: int) -> None:
        with self._lock:
            self.low += by
            self.high += by

    @property
    def width(self) -> int:
        return self.high - self.low


class Mode(enum.Enum):
    SAFE = 1
    CAREFUL = 2
    FAST = 3


@dataclass(frozen=True)
class Request:
    name: str
    mode: Mode


class FastPathForgets(Locked):
    """One combination of arguments skips the lock."""

    def __init__(self):
        super().__init__()
        self._count = 0

    def note(
        self, request: Request, *, tier: Literal["gold", "silver", "tin"], tag: str | None = None
    ) -> None:
        if request.mode is Mode.FAST and tier == "tin" and tag is None:
            self._count += 1
            return
        with self._lock:
            self._count += 1


class BatchIsNotAtomic(Locked):
    """A batch is added one item at a time."""

    def __init__(self):
        super().__init__()
        self._items = set()

    def add_all(self, items: list[int]) -> None:
        for item in items:
            with self._lock:
                self._items.add(item)

    def __len__(self) -> int:
        with self._lock:
            return len(self._items)


class Pair(Locked):
    def __init__(self):
        super().__init__()
        self._items, self._total = [], 0

    def add(self, item: int) -> None:
        with self._lock:
            self._items.append(item)
            self._total += item

    def read(self) -> tuple[int, int]:
        with self._lock:
            return len(self._items), self._total


class CloneForgets(Pair):
    """The copy lacks a field."""

    def clone(self):
        twin = CloneForgets()
        with self._lock:
            twin._items = [*self._items]
        return twin


class CloneIsTorn(Pair):
    """The copy is taken in two critical sections."""

    def clone(self):
        twin = CloneIsTorn()
        with self._lock:
            twin._items = [*self._items]
        with self._lock:
            twin._total = self._total
        return twin


class CloneIsItself(Pair):
    """The object changes, and yet is its own copy."""

    def clone(self):
        return self


class CloneSteals(Pair):
    """Cloning empties the source."""

    def clone(self):
        twin = CloneSteals()
        with self._lock:
            twin._items, twin._total, self._items = self._items, self._total, []
        return twin


class WrongOnceSealed(Locked):
    """Only after three particular calls does an unlocked path open."""

    def __init__(self):
        super().__init__()
        self._stage, self._count = 0, 0

    def _advance(self, stage):
        with self._lock:
            if self._stage == stage:
                self._stage += 1

    def configure(self) -> None:
        self._advance(0)

    def start(self) -> None:
        self._advance(1)

    def seal(self) -> None:
        self._advance(2)

    def tick(self) -> int:
        with self._lock:
            if self._stage < 3:
                return -1
            count = self._count
        time.sleep(0.01)
        with self._lock:
            self._count = count + 1
            return count


class SharesItsLog(Locked):
    """No method shows the list that a copy shares."""

    def __init__(self):
        super().__init__()
        self._log = []

    def note(self, line: str) -> None:
        with self._lock:
            self._log.append(line)

    def clone(self):
        twin = SharesItsLog()
        twin._log = self._log
        return twin


class OverdrawsALargeLimit(Locked):
    """Only two large amounts pass the check one by one and the limit together."""

    spent = 0

    def spend(self, amount: int) -> bool:
        with self._lock:
            if not 0 <= amount <= 1000 - self.spent:
                return False
        with self._lock:
            self.spent += amount
            return True


class FinishesTwice(Locked):
    """The fault needs a job that was added and then put in one particular mode."""

    def __init__(self):
        super().__init__()
        self._modes = {}

    def add(self, job: str) -> None:
        with self._lock:
            self._modes[job] = None

    def choose(self, job: str, mode: Mode) -> None:
        with self._lock:
            if job in self._modes:
                self._modes[job] = mode

    def finish(self, job: str) -> bool:
        with self._lock:
            if self._modes.get(job) is not Mode.FAST:
                return False
        with self._lock:
            self._modes[job] = None
            return True
