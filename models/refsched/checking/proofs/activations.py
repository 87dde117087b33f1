"""Counts a gang's requests to activate its members, in a model and in the scheduler."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import product

import z3

from racecheck import Theorem
from refsched.api.builders import make_node, make_pod
from refsched.api.objects import Pod, PodGroup
from refsched.checking.proofs.terms import Term, evaluate
from refsched.cluster.api_server import ApiServer
from refsched.cluster.clock import ManualClock
from refsched.plugins.coscheduling import Coscheduling
from refsched.queue.scheduling_queue import SchedulingQueue
from refsched.scheduler.inline import InlineScheduler
from refsched.scheduler.parts import Parts

LARGEST_GANG_RUN = 1000


def requests_so_far(plugin: type[Coscheduling], size: int, min_member: int) -> list[int]:
    """Schedules a gang that fits. Returns the number of activations asked for, after each attempt."""
    asked: list[Pod] = []

    class CountingQueue(SchedulingQueue):
        def activate(self, pods: Sequence[Pod]) -> None:
            asked.extend(pods)
            super().activate(pods)

    members = [make_pod(f"member-{index}", group="gang") for index in range(size)]
    objects = [make_node("node", pods=size), PodGroup(name="gang", min_member=min_member), *members]
    api, totals = ApiServer(objects, clock=ManualClock()), []
    with InlineScheduler(api, plugins=[plugin], parallelism=1, parts=Parts(queue=CountingQueue)) as scheduler:
        while scheduler.step():
            totals.append(len(asked))
    return totals


def activation_theorem(plugin: type[Coscheduling], rule: Callable[[Term, Term], Term]) -> Theorem:
    """By induction on the members assigned. `rule` is the model of the plugin's `activation_rule`."""
    size, min_member, assigned, requests = z3.Ints("size min_member assigned requests")

    def after_permit(size: Term, min_member: Term, assigned: Term, requests: Term) -> Term:
        return requests + z3.If(rule(assigned + 1, min_member), size - 1, 0)

    def invariant(assigned: Term, requests: Term) -> Term:
        return requests <= z3.If(assigned == 0, 0, size - 1)

    def compare() -> Iterator[tuple[object, object, object]]:
        numbers = (*range(1, 12), 100, 101, 10**6, 2**31)
        for pair in product(numbers, numbers):
            yield (
                f"activation_rule{pair}",
                evaluate(rule(*map(z3.IntVal, pair))),
                plugin.activation_rule(*pair),
            )
        for members, quorum in ((each, quorum) for each in range(1, 7) for quorum in range(1, each + 1)):
            totals = [0]
            for done in range(members):
                totals.append(evaluate(after_permit(*map(z3.IntVal, (members, quorum, done, totals[-1])))))
            yield (
                f"a gang of {members}, minMember {quorum}",
                totals[1:],
                requests_so_far(plugin, members, quorum),
            )

    def replay(case: str, value: Callable[[Term], int]) -> tuple[str, str] | None:
        members, quorum = value(size), value(min_member)
        if members > LARGEST_GANG_RUN or (total := requests_so_far(plugin, members, quorum)[-1]) < members:
            return None
        return (
            f"a gang of {members} with minMember {quorum}",
            f"the scheduler asks for {total} activations, where {members - 1} would do",
        )

    is_a_gang = z3.And(min_member >= 1, min_member <= size)
    so_far = z3.And(is_a_gang, assigned >= 0, assigned <= size, requests >= 0, invariant(assigned, requests))
    return Theorem(
        statement="A gang of N causes at most N - 1 activations.",
        bounds="any N and minMember; one try at placing the gang, which ends if a member is unreserved",
        cases={
            "start": (is_a_gang, invariant(z3.IntVal(0), z3.IntVal(0))),
            "permit": (
                z3.And(so_far, assigned < size),
                invariant(assigned + 1, after_permit(size, min_member, assigned, requests)),
            ),
            "conclusion": (so_far, requests <= size - 1),
        },
        compare=compare,
        replay=replay,
    )
