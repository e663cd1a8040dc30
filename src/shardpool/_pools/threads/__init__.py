"""`Pool`, whose shards belong to threads."""
