"""The parts that are only told of outcomes, and that can fail without harm to any job."""
