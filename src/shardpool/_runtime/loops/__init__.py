"""Event loops on threads of ours, and timers on any loop."""
