"""The fleet's Redis: its keys and clients, heartbeats, and the Celery consumer."""
