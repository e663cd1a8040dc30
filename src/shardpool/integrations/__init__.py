"""Adapters for frameworks. Each module is imported on its own, with its framework."""
