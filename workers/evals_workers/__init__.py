"""Execution of scorers and targets, in local processes or in a Celery worker behind Redis."""
