"""Every decision of a pool, free of I/O; and in `flows`, the calls to its manager."""
