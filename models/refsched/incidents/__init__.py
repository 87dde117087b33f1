"""Reported concurrency bugs of Kubernetes schedulers. Each public module here defines one, as `INCIDENT`."""

from refsched.incidents._catalogue import all_incidents, find_incident
from refsched.incidents._loading import load_incident
from refsched.incidents._record import Incident, Kind, Signature, Symptom, Version
from refsched.incidents._reproduction import Reproduction, reproduce

__all__ = [
    "Incident",
    "Kind",
    "Reproduction",
    "Signature",
    "Symptom",
    "Version",
    "all_incidents",
    "find_incident",
    "load_incident",
    "reproduce",
]
