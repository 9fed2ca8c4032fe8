import pkgutil
import subprocess
import sys
from importlib import import_module

import pytest

from evals_core import Scorer, Target
from evals_workers import builtins
from evals_workers.builtins import builtin_scorers
from evals_workers.registry import BUILTIN_TARGETS

SHARED_BUILTIN_MODULES = {"evals_workers.builtins.answers", "evals_workers.builtins.extras"}
SLOW_IMPORT_LIBRARIES = {
    *("aiohttp", "celery", "jinja2", "jsonschema", "nltk", "numpy", "rapidfuzz", "redis"),
    *("regex", "rouge_score", "sacrebleu", "scipy", "sentence_transformers"),
}


def list_imported_modules(statement):
    script = f"from evals_workers.builtins import *; {statement}; import sys; print(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", script], text=True).split())


def test_builtin_call_imports_no_other_builtin_or_library():
    module_names = list_imported_modules("assert builtin_scorers()['number']('1', 1)")
    assert {name for name in module_names if ".builtins." in name} == {
        "evals_workers.builtins.numeric",
        *SHARED_BUILTIN_MODULES,
    }
    assert not module_names & SLOW_IMPORT_LIBRARIES


def test_listing_builtins_imports_no_library():
    assert not list_imported_modules("list(builtin_scorers().values())") & SLOW_IMPORT_LIBRARIES


def test_builtins_that_run_code_or_send_requests_are_sealed():
    scorers, targets = builtin_scorers(), BUILTIN_TARGETS
    assert all(scorers[id].sealed for id in ("command", "http", "python_tests", "all", "not"))
    assert all(target.sealed for target in targets.values())


@pytest.mark.parametrize(
    ("declaration_type", "registry"), [(Scorer, builtin_scorers()), (Target, BUILTIN_TARGETS)]
)
def test_registry_lists_every_declared_builtin(declaration_type, registry):
    module_names = [module.name for module in pkgutil.iter_modules(builtins.__path__)]
    modules = [import_module(f"evals_workers.builtins.{name}") for name in module_names]
    members = [member for module in modules for member in vars(module).values()]
    declarations = [member for member in members if isinstance(member, declaration_type)]
    assert dict(registry) == {declaration.id: declaration for declaration in declarations}
    assert len(registry) == len(declarations)


def test_lookup_imports_only_declaring_module():
    module_names = list_imported_modules(
        "builtin_scorers()['rouge']; builtin_scorers().get('unknown')"
    )
    builtin_modules = {name for name in module_names if ".builtins." in name}
    assert builtin_modules == {"evals_workers.builtins.text", *SHARED_BUILTIN_MODULES}
