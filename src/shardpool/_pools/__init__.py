"""The two pools: their flows, and the runners that block or await for them."""
