"""The fleet worker: a Celery worker whose pool runs each batch in forked processes."""
