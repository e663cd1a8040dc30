"""Measures shardpool beside its peers, and compares each ratio with its target."""
