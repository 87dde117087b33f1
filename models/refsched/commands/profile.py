"""Show which plugins a KubeSchedulerConfiguration runs at each extension point."""

from __future__ import annotations

import argparse
import json

from refsched.api.documents import printable
from refsched.commands.scheduling_output import print_table, read_configuration
from refsched.scheduler.scheduler import Scheduler


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "config", metavar="CONFIG", help="a configuration or its ConfigMap, or - for standard input"
    )


def run(options: argparse.Namespace) -> int:
    profiles = Scheduler((), read_configuration(options.config)).profiles
    if options.json:
        name, first = next(iter(profiles.items()))
        print(json.dumps({"schedulerName": name, "plugins": first.order, "weights": first.weights}, indent=2))
        return 0
    for index, (name, profile) in enumerate(profiles.items()):
        print("\n" * bool(index) + f"Profile {printable(name)}")
        listed = {
            **profile.order,
            "score": [f"{each} ({profile.weights[each]})" for each in profile.order["score"]],
        }
        print_table(
            ("POINT", "PLUGINS (WEIGHT)"),
            ((point, ", ".join(names) or "-") for point, names in listed.items()),
        )
    return 0
