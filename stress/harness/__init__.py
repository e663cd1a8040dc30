"""What runs a workload, and what tells whether the pool kept its promises meanwhile."""
