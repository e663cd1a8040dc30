"""A small Django project. Its database comes from the PG* environment variables."""
