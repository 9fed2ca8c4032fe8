"""The check that a built-in's optional dependency is installed."""

from importlib.util import find_spec

from evals_workers.invocation import require_option


def require_extra(module: str, extra: str) -> None:
    """Raise InvalidSuiteError unless `module` is installed. It is not imported, which is slow."""
    advice = f"Install it with: pip install 'evalfleet[{extra}]'"
    require_option(find_spec(module), "", f"this scorer needs {module.replace('_', '-')}. {advice}")
