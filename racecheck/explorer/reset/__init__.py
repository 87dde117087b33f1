"""Puts pre-existing state back between schedules."""
