"""Every feature's cost as a multiple of a plain job's: `python -m benchmarks.features`."""
