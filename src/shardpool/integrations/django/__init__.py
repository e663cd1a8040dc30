"""A pooled PostgreSQL backend for Django: `"ENGINE": "shardpool.integrations.django"`."""
