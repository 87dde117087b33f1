"""List the reported scheduler bugs that racecheck knows, or describe one."""

from __future__ import annotations

import argparse
import json

from refsched.incidents import all_incidents, find_incident


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", nargs="?", help="an incident's name, or its owner/repo#N")


def run(options: argparse.Namespace) -> int:
    incidents = all_incidents() if options.name is None else (find_incident(options.name),)
    if options.json:
        print(json.dumps([incident.to_json() for incident in incidents], indent=2))
    elif options.name is None:
        width = max(len(incident.name) for incident in incidents)
        for incident in incidents:
            print(f"{incident.name:{width}}  {incident.title} ({incident.references[0]})")
    else:
        (incident,) = incidents
        print(f"{incident.name}: {incident.title}\n\n{incident.description}")
        print(f"References: {', '.join(incident.references)}")
        for version in incident.faulty:
            if symptom := version.symptom or incident.symptom:
                flag = "" if version is incident.faulty[0] else f" --version {version.name}"
                print(f"\nracecheck reproduce {incident.name}{flag}\n  {symptom.seen_as}")
    return 0
