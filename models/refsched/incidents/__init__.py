"""Reported concurrency bugs of Kubernetes schedulers. Each public module here defines one, as `INCIDENT`."""

from refsched.incidents._catalogue import all_incidents, find_incident
from refsched.incidents._record import Incident, Kind, Signature, Version

__all__ = ["Incident", "Kind", "Signature", "Version", "all_incidents", "find_incident"]
