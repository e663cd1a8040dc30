"""Seeded, bounded workloads for the pools, judged by the backend's own books: `nox -s stress`."""
