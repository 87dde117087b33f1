"""What `racecheck verify` proves of the scheduler (`current`), and refutes of its past (`historical`)."""
