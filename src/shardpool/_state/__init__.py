"""Every decision of a pool. Each is made under the pool's lock, and does no I/O."""
