"""The dashboard: read-only pages and metrics, served from the store."""
