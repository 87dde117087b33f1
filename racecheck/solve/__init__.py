"""What needs a solver. z3 and CrossHair load only when asked for."""
