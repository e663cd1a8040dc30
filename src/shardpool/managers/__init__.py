"""Ready-made managers. Each module is imported on its own, with its driver."""
