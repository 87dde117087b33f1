"""A Hypothesis machine that drives the real scheduler: cluster events and thread steps, in any order."""

from refsched.checking.machines.machine import SchedulerMachine

__all__ = ["SchedulerMachine"]
