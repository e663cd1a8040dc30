"""Load, faults and measurements that take too long to be tests."""
