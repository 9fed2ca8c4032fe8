"""Stored runs as users see them: the store, reports, the inventory and verification."""
