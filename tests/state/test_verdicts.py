"""Every faulty class is rejected for its own fault, and every sound one is accepted."""

import pytest

import racecheck
from support import faulty_states, sound_states

WRONG, DEADLOCK, RACE, CLONE = "is not linearizable", "can deadlock", "has a data race", "has a faulty clone"
# The verdict, and the calls that the smallest scenario has before, in each thread, and after.
FAULTS = {
    "UnlockedTally": (WRONG, (0, [1, 1], 1)),
    "SplitReservation": (WRONG, (0, [1, 1], 0)),
    "ShallowClone": (f"{CLONE}: the copy shares ShallowClone._pods[", (3, [], 1)),
    "UnlockedReader": (WRONG, (0, [1, 1], 0)),
    "Bank": (DEADLOCK, (0, [1, 1], 0)),
    "Philosophers": (DEADLOCK, (0, [1, 1, 1], 0)),
    "ThreeLocks": (DEADLOCK, (0, [1, 1, 1], 0)),
    "Account": (DEADLOCK, (0, [1, 1], 0)),
    "RelocksOnOnePort": (DEADLOCK, (1, [], 0)),
    "LeaksItsLock": (DEADLOCK, (0, [1, 1], 0)),
    "ReadsTwice": (DEADLOCK, (0, [1, 1], 0)),
    "WritesUnderReadLock": (RACE, (0, [1, 1], 0)),
    "LoadThenStore": (WRONG, (0, [1, 1], 0)),
    "SyncMapCheckThenStore": (WRONG, (0, [1, 1], 0)),
    "OverfillsAtSixteen": (WRONG, (15, [1, 1], 0)),
    "TornSum": (WRONG, None),
    "WaitsWithIf": (WRONG, None),
    "WakesOnlyOne": (DEADLOCK, (0, [1, 1, 1], 0)),
    "WaitsUnderALock": (DEADLOCK, (0, [1, 1], 0)),
    "HandsOutItsList": (RACE, (0, [1, 1], 0)),
    "YieldsUnlocked": (RACE, (0, [1, 1], 0)),
    "TwoConnections": (WRONG, (0, [1, 1], 0)),
    "TornRange": (WRONG, (0, [1, 1], 0)),
    "FastPathForgets": (RACE, (0, [1, 1], 0)),
    "BatchIsNotAtomic": (WRONG, (0, [1, 1], 0)),
    "CloneForgets": (CLONE, (2, [], 1)),
    "CloneIsTorn": (WRONG, (0, [1, 1], 1)),
    "CloneIsItself": (f"{CLONE}: the copy is the object itself", (2, [], 0)),
    "CloneSteals": (CLONE, (2, [], 1)),
    "SharesItsLog": (f"{CLONE}: the copy shares SharesItsLog._log", (2, [], 0)),
    "OverdrawsALargeLimit": (WRONG, (0, [1, 1], 0)),
    "FinishesTwice": (WRONG, (2, [1, 1], 0)),
    "WrongOnceSealed": (WRONG, (3, [1, 1], 0)),
}
SOUND = [
    each
    for each in vars(sound_states).values()
    if isinstance(each, type) and each.__module__ == sound_states.__name__ and each.__doc__
]


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_found_shrunk_and_shown_again_by_the_pasted_test(name, monkeypatch):
    verdict, shape = FAULTS[name]
    check_state = racecheck.check_state
    with pytest.raises(racecheck.StateError) as caught:
        check_state(getattr(faulty_states, name))
    assert str(caught.value).startswith(f"{name} {verdict}")

    def spy(factory, scenario):
        before, threads, after = (scenario.get(stage, []) for stage in ("before", "threads", "after"))
        assert shape in (None, (len(before), [*map(len, threads)], len(after)))
        check_state(factory, scenario=scenario)

    monkeypatch.setattr(racecheck, "check_state", spy)
    pasted = {}
    exec(str(caught.value).partition("A test to paste:")[2], pasted)
    (test,) = (each for key, each in pasted.items() if key.startswith("test_"))
    with pytest.raises(racecheck.StateError) as again:
        test()
    assert str(again.value).startswith(f"{name} {verdict}")


@pytest.mark.parametrize("kind", SOUND, ids=lambda kind: kind.__name__)
def test_a_sound_class_is_accepted(kind):
    summary = racecheck.check_state(kind, effort=0.25)
    assert summary.schedules >= summary.scenarios > 3
