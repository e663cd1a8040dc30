"""The two pools: thin drivers that do the blocking or the awaiting for the state."""
