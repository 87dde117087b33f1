"""Scores, and how many nodes are scored."""

from refsched.framework.interfaces import NodeScore
from refsched.framework.scores import default_normalize_score
from refsched.plugins.node_resources import least_allocated, most_allocated
from refsched.scheduler.algorithm import num_feasible_nodes_to_find


def normalized_scores_are_in_range(scores: list[int], reverse: bool) -> list[int]:
    """Normalising gives each node a score from 0 to 100.

    pre: len(scores) <= 3 and all(score >= 0 for score in scores)
    post: len(_) == len(scores) and all(0 <= score <= 100 for score in _)
    """
    nodes = [NodeScore("node", score) for score in scores]
    default_normalize_score(nodes, reverse)
    return [node.score for node in nodes]


def allocation_scores_are_in_range(requested: int, capacity: int) -> tuple[int, int]:
    """LeastAllocated and MostAllocated score from 0 to 100, on an overcommitted node too.

    pre: requested >= 0 and capacity > 0
    post: 0 <= _[0] <= 100 and 0 <= _[1] <= 100
    """
    return least_allocated(requested, capacity), most_allocated(requested, capacity)


def nodes_to_find_are_enough_and_exist(nodes: int, percentage: int) -> int:
    """The search wants 100 nodes or all of them, and never more than there are.

    pre: nodes >= 0 and 0 <= percentage <= 100
    post: min(nodes, 100) <= _ <= nodes
    """
    return num_feasible_nodes_to_find(nodes, percentage)
