from tests.support.stored_runs import project

__all__ = ["project"]
