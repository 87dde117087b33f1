"""Helpers for the tests of refsched."""

from refsched import ApiServer, ManualClock, Pod, PodGroup, Scheduler, make_pod, parse_configuration
from refsched.scheduler.inline import InlineScheduler


def profile(**fields):
    """A configuration of one profile."""
    return parse_configuration({"profiles": [fields]})


def with_args(plugin, **args):
    return profile(pluginConfig=[{"name": plugin, "args": args}])


def gang(name, size, min_member=None, **fields):
    members = [make_pod(f"{name}-{index}", group=name, **fields) for index in range(size)]
    return [PodGroup(name=name, min_member=min_member or size), *members]


def threaded(objects, *arguments, graceful_deletion=False, **options):
    """A scheduler on real threads, whose time passes only by `advance`."""
    api = ApiServer(objects, clock=ManualClock(), graceful_deletion=graceful_deletion)
    return Scheduler(api, *arguments, **{"parallelism": 3, **options})


def inline(objects, *arguments, **options):
    return InlineScheduler(ApiServer(objects, clock=ManualClock()), *arguments, parallelism=1, **options)


def settle(scheduler, seconds=0):
    """Each pod's node by the pod's name, once `seconds` have passed."""
    scheduler.wait_until_idle()
    if seconds:
        scheduler.clock.advance(seconds)
        scheduler.wait_until_idle()
    return {pod.name: pod.node_name or None for pod in scheduler.api.all(Pod)}


def stored(scheduler, name):
    return scheduler.api.get(Pod, f"default/{name}")


def places(scheduler):
    return {each.pod.name: each.place for each in scheduler.queue.contents()}
