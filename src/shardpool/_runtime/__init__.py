"""Threads, loops and timers, and what forks, signals and imports do to them. No pool is known."""
