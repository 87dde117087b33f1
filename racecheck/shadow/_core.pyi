"""The C extension. Nothing here is public."""

from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, TypeVar, final

_T = TypeVar("_T")

# Instrumented code holds `gate` and its sites as constants.

@final
class Gate:
    on: bool
    """Whether hooks run: an observer is set, or a race is possible just now."""

gate: Gate

@final
class Site:
    """A place in the source that touches shared memory."""

    hook: int
    tags: int
    name: str
    """The attribute, variable or method, mangled; empty for an item."""
    text: str
    """The source of the object or container, such as `self.cache`."""
    file: str
    line: int
    def __new__(cls, hook: int, tags: int, name: str, text: str, file: str, line: int) -> Site: ...
    def __getitem__(self, operand: Any) -> Any: ...

def mark_code(code: CodeType, mark: int) -> None: ...
def code_mark(code: CodeType) -> int: ...
def describe_operation(
    function: object, effect: int, subject: int, key: int, reads: int, keyword: str, method: str, /
) -> None:
    """Calls of `function` have `effect` on argument `subject`, and read those in the bit set `reads`.

    `self` is argument 0, and -1 means no such argument. The first that is read, or else the later of
    subject and key, may also come by `keyword`. A subclass that defines `method` does something else.
    """

def describe_types(
    containers: tuple[type, ...],
    views: tuple[type, ...],
    adapters: tuple[type, ...],
    queues: tuple[type, ...],
) -> None: ...

# Observing: how a scheduler or a recorder sees accesses.

def observe(
    observer: Callable[[Site | None, Any, Any, int], object] | None,
    writes_only: bool = False,
    on_call: Callable[[Site, Any, Any, tuple[Any, ...]], Callable[[], object] | None] | None = None,
    /,
) -> None:
    """Call `observer(site, target, key, effect)` just before each access, on the thread that makes it.

    `effect` is an `Effect`, and `key` is None where that has none. The observer may block or switch
    greenlets; the access follows at once when it returns, and what it raises is raised there. Its
    caller's frame is the instrumented code. An attribute is announced on the object that the source
    names, even where its class holds the value; methods, properties, immutable objects and
    `threading.local` objects are not announced. `site` is None for `announce`.

    `on_call(site, function, receiver, operands)` comes before code that is not instrumented gets anything
    that may be mutable. `function` is None for an operator, and `receiver` unless the function is unbound.
    What it returns for a function is called afterwards.
    """

def filtered(observer: Callable[[Site | None, Any, Any, int], object], /) -> Callable[..., object]:
    """`observer`, less the accesses that are hidden between `begin_filter` and `end_filter`."""

def begin_filter(
    treatment: Callable[[Site], int],
    on_stretch: Callable[[], object],
    readers: dict[object, bool],
    sort_of: Callable[[type], int],
    asks_anew: bool,
    /,
) -> None:
    """The caller keeps alive each site whose treatment it is asked for.

    `on_stretch` is called after many hidden accesses in one time slice. `readers` are built-ins that change
    nothing, each with whether it looks into nested containers.
    """

def end_filter() -> tuple[int, set[Site], set[Site]]:
    """How many accesses were hidden, the sites that hid a race, and those that must split objects to tell."""

def fast_steps(*parts: object) -> tuple[Callable[..., Any], ...]:
    """See `explorer/runtime/fast_steps.py`."""

def lock_step(action: str, fields: tuple[object, ...], /) -> Callable[..., Any]:
    """A fast path in front of one of the explorer's lock handlers; see `c/lock_steps.c`."""

def free_test(is_held: Callable[[Any], object], ids: set[int], /) -> Callable[[Any], bool]:
    """The function `not is_held(lock) and id(lock) not in ids`."""

def identity_in_loop(value: object, /) -> object:
    """A number or string itself, the address of a C iterator's type, or else the value's address."""

def local_state(innermost: FrameType, depth: int, skipped_folder: str, /) -> list[object]:
    """The instruction of each of so many running frames, and `identity_in_loop` of its variables."""

def innermost_in(
    tables: dict[int, list[_T | None]], make_table: Callable[[CodeType], list[_T | None]], /
) -> _T | None:
    """The first entry that the stack's instructions have in the tables of their code, by `f_lasti // 2`.

    `tables` goes by the code's address, and gains those that it lacks. Nothing else may change it.
    """

def switch_filter(thread: int, /) -> None: ...
def order(number: int, mode: int, /) -> None:
    """Tell the filter of a step on a lock, queue or thread, by its number and mode in the trace."""

def touch(target: object, writes: bool, /) -> None:
    """Tell the filter of a use that no observer sees."""

def show_accesses(count: int, /) -> None:
    """Hide none of the next so many, until a context switch."""

def hidden_progress() -> int:
    """It changes with each hidden write or step of a loop."""

by_address: tuple[dict[int, int], dict[int, int]]
"""An object's `id` is removed from these when it dies, if `sees_deaths_of` its type."""

def sees_deaths_of(kind: type, /) -> bool: ...
def referent(weak: object, /) -> Any:
    """What a weak reference or proxy refers to, or None."""

def announce(target: object, key: object, effect: int, /) -> bool:
    """Tell the observer, and not the detector, of an atomic access. Returns whether there is one."""

# Arrays: NumPy's, memory views, maps and those of ctypes.

def watch_arrays(
    hook: Callable[[Site | None, Any, tuple[Any, ...], Any], Callable[[Any], object] | None], site: Site, /
) -> None:
    """Call `hook(site, function, operands, keywords)` before a use that the core does not record by itself.

    `function` is None for a subscript, whose operands are the array, the key and any value to be stored. A
    method's first operand is `self`. What the hook returns is called with the result, unless the use raises.
    `site` stands in where an access has none. Calls are not watched until an array is met again.
    """

def watch_numpy(array_type: type, ufunc_type: type, enabled: bool, /) -> None: ...
def owner_of(array: object, /) -> Any:
    """The object whose memory it shows, which may be itself. None if it is no array."""

def select(array: object, key: object, /) -> tuple[bytes, int, int] | None:
    """The layout of `array[key]` within its owner, its index there or -1, and the size of the owner's items.

    The layout is empty if nothing is selected. None if the key is more than integers and slices.
    """

def overlap(first: bytes, second: bytes, /) -> bool: ...
def touch_array(
    site: Site | None, array: object, keys: tuple[object, ...], writes: bool, tags: int, position: int, /
) -> None:
    """Record an access of `array[key]` for each key. Without a site, `position` says which operand it is."""

def pass_array(array: object, name: str, /) -> None:
    """If another thread's use may race with this one, add `name`, which must never die, to the set below."""

unchecked_array_calls: set[str]

def recording() -> bool: ...

# Replacing built-in functions, however they were imported or bound.

def intercept(builtin: object, handler: Callable[..., Any] | None, /) -> Callable[..., Any]:
    """Send every call of a C function or method to `handler`; a method's `self` comes first.

    Returns the previous handler, at first the real function. Pass that back to restore it.
    None changes nothing. Calls by a trace function that is not instrumented still go to the real one.
    """

def around(
    function: Callable[..., Any],
    before: Callable[..., object] | None,
    after: Callable[..., object] | None,
    always: bool = False,
    is_thread: bool = False,
    /,
) -> Callable[..., Any]:
    """`function` with no frame added, between `before(*args)` and `after(result, *args)`.

    `result` is the exception if one was raised. Both are skipped while `gate` is off, unless `always`.
    With `is_thread` it is all that a thread runs, and an uncaught exception is reported as `function`'s.
    """

def lock_handler(real: Callable[..., Any], action: str, /) -> Callable[..., Any]: ...

# Detecting. All of these do nothing until `detect(True)`.

def detect(enabled: bool, /) -> None:
    """Start or stop the detector. Either way every access so far is forgotten."""

def detecting() -> bool: ...

@final
class Thread:
    """A thread's clock. `Thread(info)` is a child of the current thread; reports name it by `info`."""

    info: object
    ended: bool
    def __new__(cls, info: object, counted: bool = True) -> Thread: ...
    def enter(self) -> None:
        """Make this the current thread of the calling OS thread."""
    def end(self) -> None: ...

def current_thread() -> Thread: ...
def join(thread: Thread, /) -> None:
    """Order all that an ended thread did before what the current thread does next."""

def release(channel: object, key: int = 0, /) -> None:
    """Order what this thread has done before whatever follows `acquire(channel, key)`."""

def acquire(channel: object, key: int = 0, /) -> None: ...
def before_put(queue: object, item: object, /) -> None:
    """As `release`, for one `after_get` of this item. It also follows the get that made room for it."""

def after_get(item: object, queue: object, /) -> None: ...
def give(semaphore: object, count: int, /) -> None: ...
def take(semaphore: object, remaining: int, /) -> None:
    """Follow every `give` but those of the last `remaining` permits."""

def rest() -> None:
    """Stop recording if this is the only thread and it follows all that the others did."""

def count_loops(change: int, /) -> None:
    """Hooks run for as long as an event loop does."""

def run_task(task: int, name: int, /) -> None:
    """This thread's loop now runs that task or callback, or with 0 none. Its records have `name` as slot."""

def linger(microseconds: int, /) -> None:
    """Let other threads run, unless an observer decides when they do."""

def order_cached_results(cache_type: type, /) -> None:
    """From now on, a call of such an object that returns an old result follows the call that built it."""

def hold(lock: object, blocking: bool, shared: bool = False, /) -> None:
    """The current thread now holds `lock`. This is for reports and lock order; it orders nothing."""

def unhold(lock: object, /) -> None: ...
def watch(obj: object, label: str, deep: bool, /) -> bool:
    """Returns whether that changed anything."""

def watch_class(cls: type, label: str, deep: bool, /) -> None: ...
def on_watched_value(adopt: Callable[[object, str, str | None, bool], object], /) -> None:
    """Call `adopt(value, label, attribute, deep)` when a watched object first yields that value."""

def begin_import() -> int: ...
def end_import(began: int, /) -> None: ...
def settle() -> None:
    """Join every ended thread, and let races that were reported be reported again."""

def after_fork() -> None: ...
def drain() -> list[tuple[Any, ...]]:
    """The races and lock nestings seen since the last call."""

def take_log(room: int, /) -> list[tuple[Any, ...]]:
    """The steps logged since the last call. Up to `room` more are logged from now on."""

def context(number: int, /) -> tuple[Site | None, list[tuple[CodeType, int]], list[int]]:
    """An access's site, its stack as code objects and instruction numbers, and its locks' contexts."""

def source_of(context: int, /) -> int:
    """For a write of an argument, the context of the read that its value may have come from, or 0."""

def explain_crashes(descriptor: int, folder: bytes, activity: bytes, option: bytes, /) -> None:
    """On a fatal signal, say whether a library in `folder` crashed, when, and what to give `option`."""

def threads() -> list[tuple[object, list[tuple[int, int]], int]]:
    """For each live thread: its info, the id and context of each lock held, the id of the lock awaited."""

untracked_types: set[str]

def statistics() -> dict[str, int]: ...
