import itertools

import pytest

from support.go_traces import WRAPPINGS, go_test_json, outline, paste, prefixed, read

CLEAN = [
    "pastes/cyclestate_race_plain",
    "pastes/devices_panic_logged_and_repanicked",
    "pastes/heap_race_bazel_paths",
    "pastes/ledger_race_lost_stack",
    "pastes/cart_atomic_race",
    "pastes/lru_generics_race",
    "pastes/queue_test_timeout",
    "pastes/volumebinding_map_klog",
    "runtime/quit",
    "runtime/race",
    "runtime/repanic",
]


@pytest.mark.parametrize("wrapping", WRAPPINGS)
def test_a_wrapped_trace_reads_like_the_clean_one(wrapping):
    for name in CLEAN:
        clean = outline(read(paste(name)))
        assert clean
        assert outline(read(WRAPPINGS[wrapping](paste(name)))) == clean, name


@pytest.mark.parametrize(
    "label",
    [
        lambda text, name: prefixed(f"[pod/{name}/main] ")(text),
        lambda text, name: prefixed(f"{name}-1  | ")(text),
        lambda text, name: prefixed(f"Mar 04 09:15:02 node-1 {name}[21]: ")(text),
        go_test_json,
    ],
)
def test_interleaved_programs_are_read_apart(label):
    one, other = paste("pastes/cyclestate_race_plain"), paste("pastes/queue_test_timeout")
    pairs = itertools.zip_longest(label(one, "a").splitlines(), label(other, "b").splitlines(), fillvalue="")
    mixed = "\n".join(itertools.chain.from_iterable(pairs))
    assert outline(read(mixed)) == outline(read(one) + read(other))
