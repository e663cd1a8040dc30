"""`AsyncPool`, whose shards belong to event loops."""
