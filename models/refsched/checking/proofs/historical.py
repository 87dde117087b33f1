"""Two rules of `current`, asked of the code that once broke them. Both are refuted."""

from refsched.checking.proofs.activations import activation_theorem
from refsched.checking.proofs.names import distinct, has_each_once, plain
from refsched.incidents.gang_activation_storm import StormingCoscheduling
from refsched.incidents.multipoint_duplicate import expand_while_deleting


def multi_point_loads_each_once(explicit: list[int], multi_point: list[int]) -> list[int]:
    """Each enabled plugin is loaded once, and no other.

    pre: len(explicit) <= 3 and len(multi_point) <= 3
    pre: distinct(explicit) and distinct(multi_point)
    post: has_each_once(_, explicit, multi_point)
    """
    return plain(expand_while_deleting(plain(explicit), plain(multi_point)))


gang_activates_each_sibling_once = activation_theorem(
    StormingCoscheduling, lambda assigned, min_member: assigned < min_member
)

# The contract uses these.
__all__ = ["distinct", "has_each_once"]
