"""Pods a second for six workloads, after Kubernetes' scheduler_perf, and the cost of each CycleState.

    python benchmarks/scheduler_throughput.py workloads [--nodes 500 5000] [--pods 200] [--parallelism 1]
    python benchmarks/scheduler_throughput.py cycle-states
    python benchmarks/scheduler_throughput.py command

Rates are per second of CPU time. `workloads` runs the scheduler on its threads, from the first pod's
creation until it is idle. `command` times `racecheck schedule --json` whole, start-up and parsing included.
"""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import yaml

from refsched import CycleState, Scheduler, make_node, make_pod
from refsched.api.labels import (
    HOSTNAME,
    ZONE,
    AffinityTerm,
    NodeAffinity,
    NodeSelectorTerm,
    PodAffinity,
    Requirement,
    Selector,
)
from refsched.api.objects import SpreadConstraint
from refsched.framework.older_cycle_states import CallerLockedCycleState, InternalLockCycleState
from refsched.scheduler.parts import Parts

APP = {"app": "web"}
IN_TWO_ZONES = NodeSelectorTerm(Selector((Requirement(ZONE, "In", ("z0", "z1")),)))
# What each workload's pods have besides their requests.
WORKLOADS = {
    "basic": {},
    "preemption": {"cpu": 3, "priority": 10},
    "node affinity": {"node_affinity": NodeAffinity((IN_TWO_ZONES,))},
    "pod affinity": {"pod_affinity": PodAffinity((AffinityTerm(ZONE, Selector.of(APP), ("default",)),))},
    "pod anti-affinity": {
        "pod_anti_affinity": PodAffinity((AffinityTerm(HOSTNAME, Selector.of(APP), ("default",)),))
    },
    "topology spread": {"spread_constraints": (SpreadConstraint(1, ZONE, selector=Selector.of(APP)),)},
}


def pods_a_second(workload, node_count, pod_count, parallelism, parts=None):
    nodes = [make_node(f"n{index}", labels={ZONE: f"z{index % 3}"}) for index in range(node_count)]
    # One pod runs on each node already; for preemption, four that fill it.
    count, cpu = (4, "900m") if workload == "preemption" else (1, "100m")
    running = [
        make_pod(f"{node.name}-{i}", cpu=cpu, node_name=node.name) for node in nodes for i in range(count)
    ]
    fields = {"cpu": "100m", "memory": "500Mi", "labels": APP, **WORKLOADS[workload]}
    pods = [make_pod(f"p{index}", **fields) for index in range(pod_count)]
    with Scheduler(nodes + running, parallelism=parallelism, parts=parts) as scheduler:
        start = time.process_time()
        for pod in pods:
            scheduler.api.create(pod)
        scheduler.wait_until_idle(None)
        seconds = time.process_time() - start
        placed = scheduler.placements()
    if not all(placed.get(pod.key) for pod in pods):
        sys.exit(f"{workload}: not every pod was placed")
    return pod_count / seconds


def workloads(options):
    print(f"{'pods a second':20}" + "".join(f"{count:>8} nodes" for count in options.nodes))
    for name in WORKLOADS:
        rates = [pods_a_second(name, count, options.pods, options.parallelism) for count in options.nodes]
        print(f"{name:20}" + "".join(f"{rate:14.0f}" for rate in rates), flush=True)


def cycle_states(options):
    generations = {
        "caller-locked (to v1.21)": CallerLockedCycleState,
        "internal lock (v1.22, v1.23)": InternalLockCycleState,
        "sync.Map (from v1.24)": CycleState,
    }
    rounds = [
        [
            pods_a_second(
                "basic", options.nodes[0], options.pods, options.parallelism, Parts(cycle_state=each)
            )
            for each in generations.values()
        ]
        for _ in range(5)
    ]
    print("time a pod, over that of the first; median of 5 rounds")
    for index, name in enumerate(generations):
        print(f"{name:30}{median(rates[0] / rates[index] for rates in rounds):6.2f}")


def command(options):
    def manifest(kind, name, **body):
        return {"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, **body}

    status = {"allocatable": {"cpu": 4, "memory": "32Gi", "pods": 110}}
    spec = {"containers": [{"name": "main", "resources": {"requests": {"cpu": "100m", "memory": "500Mi"}}}]}
    for count in sorted(options.nodes):
        documents = [manifest("Node", f"n{index}", status=status) for index in range(count)]
        documents += [manifest("Pod", f"p{index}", spec=spec) for index in range(1000)]
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "cluster.yaml")
            path.write_text(yaml.safe_dump_all(documents))
            before = resource.getrusage(resource.RUSAGE_CHILDREN)
            words = [sys.executable, "-m", "racecheck", "schedule", "--json", path]
            subprocess.run(words, stdout=subprocess.DEVNULL, check=True)
            after = resource.getrusage(resource.RUSAGE_CHILDREN)
        seconds = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
        mebibytes = after.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
        print(f"1000 pods on {count} nodes: {1000 / seconds:.0f} pods a second, {mebibytes:.0f} MiB at most")


if __name__ == "__main__":
    benchmarks = {"workloads": workloads, "cycle-states": cycle_states, "command": command}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("--nodes", type=int, nargs="+", default=[500, 5000])
    parser.add_argument("--pods", type=int, default=200)
    parser.add_argument("--parallelism", type=int, default=1)
    arguments = parser.parse_args()
    benchmarks[arguments.benchmark](arguments)
