"""The entry point of `python -m evals_orchestrator`."""

from evals_orchestrator.cli import main

main()
