"""Real servers, processes and faults for tests and benchmarks. Importing these needs no pytest."""
