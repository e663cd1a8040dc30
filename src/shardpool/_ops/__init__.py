"""For those who run a pool: diagnosis, sizing and the command."""
