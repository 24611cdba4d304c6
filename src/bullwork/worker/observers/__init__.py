"""What is told of outcomes, and may fail without harm to any job."""
