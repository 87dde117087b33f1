"""Resource arithmetic."""

from refsched.api.objects import Container, Node, Pod
from refsched.api.quantity import whole_units
from refsched.api.resources import CPU, MEMORY, add_resources, peak_requests
from refsched.checking.proofs.names import plain
from refsched.framework.node_info import NodeInfo
from refsched.plugins.node_resources import shortages

Amounts = tuple[int | None, int | None]


def _named(amounts: Amounts) -> dict[str, int]:
    return {name: each for name, each in zip((CPU, MEMORY), amounts, strict=True) if each is not None}


def resources_add_and_subtract(held: Amounts, asked: Amounts) -> bool:
    """Sums go by name, with an absent one as zero. Subtracting undoes adding, and the operands are unchanged.

    post: _
    """
    first, second = _named(held), _named(asked)
    total = add_resources(first, second)
    restored = add_resources(total, second, -1)
    return (first, second) == (_named(held), _named(asked)) and all(
        total.get(name, 0) == first.get(name, 0) + second.get(name, 0)
        and restored.get(name, 0) == first.get(name, 0)
        for name in (CPU, MEMORY)
    )


def requests_are_the_peak(containers: list[int], inits: list[tuple[int, bool]]) -> bool:
    """A pod requests what it needs at its fullest: at one init container's start, or when all run.

    pre: len(containers) <= 2 and len(inits) <= 2
    pre: all(each >= 0 for each in containers) and all(each >= 0 for each, is_sidecar in inits)
    post: _
    """
    containers, inits = plain(containers), plain(inits)

    def sidecars(started: int) -> int:
        return sum(amount for amount, is_sidecar in inits[:started] if is_sidecar)

    needs = [sidecars(index) + amount for index, (amount, _) in enumerate(inits)]
    needs.append(sidecars(len(inits)) + sum(containers))
    peak = peak_requests(
        [{CPU: each} for each in containers], [({CPU: each}, is_sidecar) for each, is_sidecar in inits]
    )
    return peak.get(CPU, 0) == max(needs)


def quantities_round_up(thousandths: int) -> int:
    """A fraction of a unit counts as a whole one.

    post: 1000 * (_ - 1) < thousandths <= 1000 * _
    """
    return whole_units(thousandths)


def pod_asking(name: str, millicores: int) -> Pod:
    return Pod(name=name, containers=(Container(requests={CPU: millicores}),))


def a_pod_fits_exactly_when_there_is_room(capacity: int, held: int, asked: int) -> bool:
    """The resource filter never overcommits a node, and never refuses a pod that has room.

    pre: capacity >= 0 and held >= 0 and asked > 0
    post: _ == (held + asked <= capacity)
    """
    node = NodeInfo(Node(name="node", allocatable={CPU: capacity}), pod_asking("held", held))
    return shortages([(CPU, asked)], node) is None
