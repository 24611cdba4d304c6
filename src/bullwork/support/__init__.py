"""Plumbing that knows nothing of jobs."""
