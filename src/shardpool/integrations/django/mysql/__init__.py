"""A pooled MySQL backend for Django: `"ENGINE": "shardpool.integrations.django.mysql"`."""
