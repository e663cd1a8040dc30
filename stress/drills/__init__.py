"""Bad days, played out on real servers for shardpool and for its peers."""
