"""The Celery app for monitoring the fleet at `EVALFLEET_REDIS_URL`.

celery -A evals_workers.app inspect active
celery -A evals_workers.app flower
"""

import os
import sys

from celery import Celery
from celery.signals import celeryd_init

from evals_core.errors import EvalError
from evals_workers.broker.celery_app import create_celery_app
from evals_workers.redis_address import RedisAddress

_URL_VARIABLE = "EVALFLEET_REDIS_URL"


def _create_app_from_environment() -> Celery:
    if not (url := os.environ.get(_URL_VARIABLE)):
        sys.exit(f"Set {_URL_VARIABLE} to the fleet's Redis URL, such as redis://localhost:6379.")
    try:
        return create_celery_app(RedisAddress.from_url(url))
    except EvalError as error:
        sys.exit(f"{_URL_VARIABLE}: {error}")


def _refuse_worker_command(**_: object) -> None:
    sys.exit("`celery worker` loads no scorers. Start a worker with `evalfleet worker FILE`.")


app = _create_app_from_environment()
celeryd_init.connect(_refuse_worker_command)
