"""The validation of a task, and the configuration that is derived from it."""

import pytest

from evals_core.errors import InvalidSuiteError
from evals_core.validation import validate_as
from evals_orchestrator.agent_tasks.drift import (
    ConfigDriftError,
    check_drift_declared,
    find_config_drift,
)
from evals_workers.agent_tasks.spec import (
    AgentSpec,
    TaskSpec,
    build_agent_configuration,
)


def make_task_document(**overrides):
    return {"id": "t", "workspace": {"kind": "local", "path": "."}, **overrides}


def test_task_spec_errors_are_all_reported_with_paths():
    document = make_task_document(
        timeout=0,
        env=["A=1"],
        workspace={"kind": "git", "url": "u"},
        runner={"commands": [True], "promt": "x"},
        verify={
            "protected_files": ["../check.py"],
            "forbid_paths": ["[z-a]", "*.{a,b}", "secrets\\keys"],
            "assertions": [{"metric": "m", "op": "lt", "value": True}],
        },
    )
    with pytest.raises(InvalidSuiteError) as raised:
        validate_as(TaskSpec, document)
    assert [error.path for error in (raised.value, *raised.value.others)] == [
        *("timeout", "env", "workspace", "runner.commands[0]", "runner.promt"),
        "verify.protected_files[0]",
        *(f"verify.forbid_paths[{index}]" for index in range(3)),
        "verify.assertions[0]",
    ]


def test_undeclared_drift_is_rejected_and_new_task_is_ignored():
    def build_configuration(model, *tasks):
        specs = [TaskSpec(**task) for task in tasks]
        return build_agent_configuration(AgentSpec(id="a", model=model), specs)

    before = build_configuration("small", make_task_document(runner={"prompt": "Fix it"}))
    edited_task = make_task_document(runner={"prompt": "Mend it"})
    after = build_configuration("large", edited_task, make_task_document(id="new"))
    with pytest.raises(ConfigDriftError, match="model: small in the baseline, large in the run"):
        check_drift_declared(find_config_drift(before, after, ["prompt"]))
    drift = find_config_drift(before, after, ["prompt", "model"])
    check_drift_declared(drift)
    differences = [(difference.field, difference.task_ids) for difference in drift]
    assert differences == [("model", []), ("prompt", ["t"])]
