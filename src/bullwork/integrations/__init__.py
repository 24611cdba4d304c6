"""Bridges to other tools. Each module imports its tool, and nothing else in bullwork imports it eagerly."""
