"""Reads Go crash reports as people paste them, and matches them with known incidents."""

from refsched.triage.matching import Match, best_matches
from refsched.triage.places import Place, locate
from refsched.triage.reader import read_reports
from refsched.triage.report import Frame, Report, Stack

__all__ = ["Frame", "Match", "Place", "Report", "Stack", "best_matches", "locate", "read_reports"]
