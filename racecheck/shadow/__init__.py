"""Clocks and shadow cells: the C extension `_core`, typed in `_core.pyi`."""
