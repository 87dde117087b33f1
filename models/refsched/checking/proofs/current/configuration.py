"""The ordered set and MultiPoint expansion."""

from refsched.checking.proofs.names import distinct, has_each_once, plain, stated_order
from refsched.config.expansion import expand_multi_point
from refsched.config.ordered_set import OrderedSet


def ordered_set_inserts_once(names: list[int]) -> list[int]:
    """The set holds each name once, in order of first insertion.

    pre: len(names) <= 4
    post: _ == [name for index, name in enumerate(names) if name not in names[:index]]
    """
    return plain(OrderedSet(plain(names)))


def ordered_set_deletes_one(names: list[int], deleted: int) -> tuple[list[int], list[int]]:
    """Deleting takes out that name alone, and leaves a copy made earlier as it was.

    pre: len(names) <= 4 and distinct(names)
    post: _ == ([name for name in names if name != deleted], names)
    """
    ordered = OrderedSet(plain(names))
    earlier = ordered.names()
    ordered.delete(*plain([deleted]))
    return plain(ordered.names()), plain(earlier)


def multi_point_loads_each_once(explicit: list[int], multi_point: list[int]) -> list[int]:
    """Each enabled plugin is loaded once, and no other.

    pre: len(explicit) <= 3 and len(multi_point) <= 3
    pre: distinct(explicit) and distinct(multi_point)
    post: has_each_once(_, explicit, multi_point)
    """
    return plain(expand_multi_point(plain(explicit), plain(multi_point)))


def multi_point_keeps_the_order(explicit: list[int], multi_point: list[int]) -> list[int]:
    """Overrides come first, then the rest of multiPoint, then the point's own plugins.

    pre: len(explicit) <= 3 and len(multi_point) <= 3
    pre: distinct(explicit) and distinct(multi_point)
    post: _ == stated_order(explicit, multi_point)
    """
    return plain(expand_multi_point(plain(explicit), plain(multi_point)))


# The contracts use these.
__all__ = ["distinct", "has_each_once", "stated_order"]
