"""Every decision of a pool, free of I/O."""
