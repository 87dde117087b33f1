"""The loop that expands multiPoint deletes from the ordered set that it ranges over. Go fixes the length of
the range at the start and reads the live array, so one plugin is skipped and the last is seen again. Both
copies then normalise one list of scores at once, and no pod is scheduled: the plugin "returns an invalid
score".

Fix: range over a copy.
"""

from refsched.incidents._frames import CRASHES
from refsched.incidents._record import Incident, Signature, Version
from refsched.scheduler.parts import Parts

NORMALIZE = ("*.*.NormalizeScore", "scheduler/helper.DefaultNormalizeScore")
RUN_SCORE = ("scheduler/framework.*.RunScorePlugins",)


def expand_while_deleting(explicit: list[str], multi_point: list[str]) -> list[str]:
    """The faulty part: `Parts(expand_multi_point=expand_while_deleting)`.

    `array` stands for what backs a Go slice of `length` names. A deletion shifts the later names down and
    leaves the last cell as it was, and the loop still visits every cell.
    """
    array, length = list(explicit), len(explicit)
    overrides = []
    for cell in range(len(array)):
        name = array[cell]
        if name in multi_point:
            overrides.append(name)
            if name in array[:length]:
                found = array.index(name)
                array[found : length - 1] = array[found + 1 : length]
                length -= 1
    return overrides + [name for name in multi_point if name not in explicit] + array[:length]


INCIDENT = Incident(
    name="multipoint-duplicate",
    title="Expanding multiPoint loads a plugin twice",
    references=("kubernetes/kubernetes#122066", "kubernetes/kubernetes#122068"),
    description=__doc__,
    faulty=(Version(name="v1.28", parts=Parts(expand_multi_point=expand_while_deleting)),),
    signatures=(
        Signature(
            kinds=CRASHES,
            at=("scheduler/framework.orderedSet.*", "scheduler/framework.*.expandMultiPointPlugins"),
        ),
        Signature(kinds=("data-race",), at=NORMALIZE, against=NORMALIZE),
        Signature(kinds=("data-race",), at=RUN_SCORE, against=(*RUN_SCORE, *NORMALIZE), same_fault=False),
    ),
)
