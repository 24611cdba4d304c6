"""Reaching Redis through redis-py: URLs, connections, routing, retries, scripts and subscriptions."""
