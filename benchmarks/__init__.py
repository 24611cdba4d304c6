"""Benchmarks of bullwork beside its peers. See README.md in this folder."""
