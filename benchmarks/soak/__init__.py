"""A bounded, seeded soak: `python -m benchmarks.soak`."""
