"""What racecheck reports, and the rules that class a race."""
