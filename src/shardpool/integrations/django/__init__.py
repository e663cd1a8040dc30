"""A pool for Django, on PostgreSQL and MySQL, that lends a connection for each statement.

This package is both an app for `INSTALLED_APPS` and the `ENGINE` for PostgreSQL.
"""
