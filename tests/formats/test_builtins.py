"""Built-in ids, keys and parameter names, and the error codes."""

import pkgutil
from importlib import import_module

from evals_core import EvalError
from evals_workers.builtins import builtin_scorers
from evals_workers.registry import BUILTIN_TARGETS
from tests.formats.golden_files import assert_matches_golden, mask_values

JUDGE = {"provider": "p", "model": "m"}
# The keys of these built-ins include data that is derived from a valid config.
CONFIGS = {
    "all": {"of": ["exact", "number"]},
    "any": {"of": {"first": "exact", "second": "number"}},
    "not": {"of": "exact"},
    "weighted": {"of": [{"use": "exact", "weight": 2}, "number"]},
    "judge": JUDGE | {"rubric": "correctness"},
    "pairwise": JUDGE,
    "panel": {"judges": [JUDGE, JUDGE | {"model": "n"}], "rubric": "relevance"},
}


def test_builtin_keys_and_parameters_match_golden(cli):
    registries = {"scorer": builtin_scorers(), "target": BUILTIN_TARGETS}
    builtins = {}
    for entry in cli("scorers", "--json").json:
        declaration = registries[entry["kind"]][entry["id"]]
        options = {option["name"]: option for option in entry["options"]}
        builtins[f"{entry['kind']} {entry['id']}"] = {
            "name": declaration.name,
            "sealed": entry["sealed"],
            "key": declaration.using(**CONFIGS.get(entry["id"], {})).key,
            "unkeyed": declaration.unkeyed,
            "options": {
                name: [option["type"], "required" if option["required"] else option["default"]]
                for name, option in options.items()
            },
        }
    assert len(builtins) == sum(map(len, registries.values()))
    assert_matches_golden("builtins", dict(sorted(builtins.items())))


def test_scorers_json_matches_golden(cli):
    (entry,) = cli("scorers", "exact", "--json").json
    entry["details"] = mask_values(entry["details"][:1])
    assert_matches_golden("scorers", entry, ["summary", "help"])


def list_subclasses(base):
    return [base, *(cls for child in base.__subclasses__() for cls in list_subclasses(child))]


def test_error_codes_match_golden():
    for package_name in "evals_core", "evals_workers", "evals_orchestrator":
        package = import_module(package_name)
        for module in pkgutil.walk_packages(package.__path__, f"{package_name}."):
            source = module.module_finder.find_spec(module.name).loader.get_source(module.name)
            if '    code = "' in (source or ""):
                import_module(module.name)
    errors = [cls for cls in list_subclasses(EvalError) if cls.__module__.startswith("evals_")]
    codes = sorted({(error.code, error.exit_code) for error in errors})
    assert_matches_golden("error_codes", codes)
