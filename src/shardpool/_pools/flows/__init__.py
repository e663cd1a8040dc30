"""The procedures that call the manager, between decisions. Each serves both kinds of pool."""
