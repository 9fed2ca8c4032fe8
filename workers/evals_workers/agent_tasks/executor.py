"""The target that runs agent tasks. A trial is a workspace, setup, the runner and verification."""

import json
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from evals_core.conditions import is_finite_number
from evals_core.errors import ExecutorError
from evals_core.reported_metrics import REPORTED_SOURCE
from evals_core.targets import STEP_KEY_HEX_DIGITS, AnyTarget, Execution, Target
from evals_core.text import describe_error, escape_surrogates, format_repr
from evals_core.usage import UsageCounter, add_usage
from evals_workers.agent_tasks import output_parsers, results, rules, shell, spec
from evals_workers.agent_tasks.files import GlobMatcher, ProtectedFiles, ProtectedPrograms
from evals_workers.agent_tasks.patch import WorkspaceSnapshot, build_patch
from evals_workers.agent_tasks.programs import ShellLine
from evals_workers.agent_tasks.redactor import TaskRedactor
from evals_workers.agent_tasks.results import TaskFailedError, TaskMetrics, TaskResult
from evals_workers.agent_tasks.shell import CommandStep
from evals_workers.agent_tasks.spec import AgentConfiguration, AgentSpec, TaskSpec
from evals_workers.agent_tasks.workspace import (
    GitClient,
    prepare_workspace,
    resolve_source_directory,
)
from evals_workers.context import get_call_context
from evals_workers.fingerprints.scripts import find_command_scripts
from evals_workers.processes.commands import CommandError, CommandScope
from evals_workers.redaction import redact_credentials, register_variables

# A task's timeout is meant for its own commands, so a short one must not abort a clone or a diff.
_MIN_GIT_TIMEOUT_SECONDS = 600.0
# Linux refuses to start a program with an environment variable of 128 KiB.
_MAX_VARIABLE_BYTES = 120_000
_USAGE_KEYS_BY_COUNTER = {"input": UsageCounter.INPUT_TOKENS, "output": UsageCounter.OUTPUT_TOKENS}


def build_task_target(
    agent: AgentSpec, tasks: Sequence[TaskSpec], config: AgentConfiguration, suite_directory: Path
) -> AnyTarget:
    """Return the target that runs, with `agent`, the task whose id is the case's name.

    Its config contains only a digest, so that no message or stored run can carry a command. A
    worker serves the target only if its own copy of the suite file gives the same digest.
    """
    tasks_by_id = {task.id: task for task in tasks}

    def run_task(case: str, trial: int, *, declared: str) -> Execution:
        if (task := tasks_by_id.get(case)) is None:
            raise ExecutorError(f"the suite file has no task {format_repr(case)}.")
        result = run_task_trial(task, agent, trial, suite_directory)
        _record_call_usage(result["accounting"])
        step_key = _compute_step_key(config, task.id, result)
        latency_ms = result["metrics"].get(results.LATENCY_METRIC)
        return Execution(result, step_key, latency_ms if is_finite_number(latency_ms) else None)

    workspace_sources = [task.workspace.path or task.workspace.url for task in tasks]
    # A trial in a local workspace may wait for the lock while each such task runs.
    local_tasks = [task for task in tasks if task.workspace.kind == "local"]
    return Target(
        function=run_task,
        id="tasks",
        name=agent.id,
        config={"declared": spec.compute_json_digest([config, workspace_sources])},
        sealed=True,
        files=[
            *_find_scripts(agent, tasks, suite_directory),
            *(str(suite_directory / path) for path in agent.files),
        ],
        timeout=max(map(_compute_max_seconds, tasks)) + sum(map(_compute_max_seconds, local_tasks)),
    )


def _find_scripts(agent: AgentSpec, tasks: Sequence[TaskSpec], suite_directory: Path) -> list[str]:
    """Return the scripts outside any workspace that the commands of `tasks` run with `agent`."""
    commands: set[str] = set()
    for task in tasks:
        commands.update(task.workspace.setup, task.runner.commands or agent.commands)
        commands.update(task.verify.measure, task.verify.commands)
    # A relative path starts at a workspace, which does not exist yet.
    cwd, variables = Path(os.devnull), {"EVALFLEET_SUITE_DIR": str(suite_directory)}
    paths = (
        path for text in commands for path in ShellLine(text, cwd, variables).iter_named_files()
    )
    edited_directories = {
        resolve_source_directory(task.workspace, suite_directory)
        for task in tasks
        if task.workspace.kind == "local"
    }
    scripts = find_command_scripts([[str(path)] for path in paths], suite_directory)
    return [path for path in scripts if edited_directories.isdisjoint(Path(path).resolve().parents)]


def _compute_max_seconds(task: TaskSpec) -> float:
    """Return a bound on a trial's duration. Normally a step times out first, with a result."""
    git_seconds = 2 * max(task.timeout, _MIN_GIT_TIMEOUT_SECONDS)
    return git_seconds + 3 * task.timeout + (task.runner.timeout or task.timeout)


def _compute_step_key(config: AgentConfiguration, task_id: str, result: TaskResult) -> str:
    """Return a digest of the configuration and of what the runner did, as for a recorded output.

    A lower score under a different key is a regression, and a higher one is not reported. A
    different score under the same key is nondeterminism, which indicates a flaky check.
    """
    inputs = [config["settings"], config["tasks"][task_id]]
    outputs = [result["patch"], result["transcript"], result["facts"].get("tool")]
    exit_codes = [record["exitCode"] for record in result["commands"] if "stdout" not in record]
    return spec.compute_json_digest([*inputs, *outputs, exit_codes])[:STEP_KEY_HEX_DIGITS]


def _record_call_usage(usage_by_source: results.UsageBySource) -> None:
    """Add a trial's usage to the current call, through which the run enforces its budget."""
    if not usage_by_source:
        return
    counts = usage_by_source.get(REPORTED_SOURCE) or next(iter(usage_by_source.values()))
    cost_usd = results.compute_known_cost(usage_by_source)
    usage = {UsageCounter.CALLS: counts["calls"]}
    usage |= {key: counts[name] for name, key in _USAGE_KEYS_BY_COUNTER.items() if name in counts}
    if cost_usd is None:
        usage[UsageCounter.UNPRICED_CALLS] = counts["calls"]
    else:
        usage[UsageCounter.COST_USD] = cost_usd
    add_usage(get_call_context().usage, usage)


def run_task_trial(
    task: TaskSpec, agent: AgentSpec, trial_index: int, suite_directory: Path
) -> TaskResult:
    """Run one trial. Whatever its commands do, return a result and leak no process or file."""
    for variables in task.env, task.runner.env, agent.env:
        register_variables(variables)
    executor = _TrialExecutor(task, agent, trial_index, suite_directory)
    try:
        with ExitStack() as stack, _classify_errors_as("command_error"):
            executor.run_steps(stack)
    except TaskFailedError as failure:
        return executor.build_result(failure)
    return executor.build_result(None)


@contextmanager
def _classify_errors_as(failure_class: results.FailureClass) -> Iterator[None]:
    try:
        yield
    except CommandError as error:
        raise TaskFailedError(failure_class, error.message) from error
    except OSError as error:
        raise TaskFailedError(failure_class, describe_error(error)) from error


class _TrialExecutor:
    """Accumulates the state of one trial, so that a failure at any step still has a result."""

    def __init__(
        self, task: TaskSpec, agent: AgentSpec, trial_index: int, suite_directory: Path
    ) -> None:
        self._task, self._agent = task, agent
        self._trial_index, self._suite_directory = trial_index, suite_directory
        self._redactor = TaskRedactor()
        redact = self._redactor.redact_log
        self._scope = CommandScope()
        self._shell = shell.TaskShell(self._scope, suite_directory, self._redactor)
        self._notes = output_parsers.TaskNotes()
        self._decoy_globs = GlobMatcher(task.reads.decoy if task.reads else ())
        self._allowed_globs = GlobMatcher(task.reads.allowed if task.reads else ())
        classify_path = self._classify_read_path if task.reads else None
        self._runner_parser = output_parsers.RunnerOutputParser(self._notes, classify_path, redact)
        self._grader_parser = output_parsers.GraderOutputParser(self._notes, redact)
        self._metrics: TaskMetrics = {}
        self._has_run_graders = False
        self._patch = ""

    def run_steps(self, stack: ExitStack) -> None:
        """Run the trial, or raise TaskFailedError. Closing `stack` releases its resources."""
        task, verify, timeout = self._task, self._task.verify, self._task.timeout
        with _classify_errors_as("setup_failed"):
            locks = stack.enter_context(ExitStack())  # released after the commands have exited
            scratch_directory = stack.enter_context(self._scope).create_temporary_directory()
            self._redactor.placeholders_by_path = {
                f"{scratch_directory}/workspace": "<workspace>",
                f"{scratch_directory}/home": "~",
                str(scratch_directory): "<scratch>",
            }
            git = GitClient(self._scope, scratch_directory, max(timeout, _MIN_GIT_TIMEOUT_SECONDS))
            workspace = prepare_workspace(task.workspace, self._suite_directory, git, locks)
            self._configure_shell(workspace.root, scratch_directory)
            # Before setup, whose products can differ between trials, as a virtual environment does.
            if digest := self._protect_programs(verify.protected_files).compute_digest():
                self._runner_parser.served_settings[results.VERIFY_FILES_SETTING] = [digest]
            step = CommandStep("workspace.setup", task.workspace.setup, timeout, "setup_failed")
            self._shell.run_step(step)
            protected_files = ProtectedFiles(workspace.root, verify.protected_files)
            protected_programs = self._protect_programs()
            pack_file = stack.enter_context(tempfile.TemporaryFile(dir=scratch_directory))  # noqa: SIM115
            snapshot = WorkspaceSnapshot(workspace, verify.forbid_paths, pack_file)

        runner_failure = self._run_agent(scratch_directory / "prompt.txt")
        workspace.root.mkdir(exist_ok=True)  # a runner that removed it has deleted every file
        changes = snapshot.find_changes()
        patch, patch_metrics = build_patch(snapshot, changes, git, self._notes)
        self._metrics |= patch_metrics
        self._patch = redact_credentials(patch)
        if self._patch != patch:
            self._notes.add("A credential was removed from the patch, so it may not apply.")
        if runner_failure:
            raise runner_failure

        protected_files.check_unchanged()
        protected_programs.check_unchanged()
        self._run_verification_commands()
        snapshot.check_forbidden_paths(changes)
        if verify.assertions:
            rules.check_assertions(verify.assertions, self.build_result(None)["metrics"])

    def _configure_shell(self, workspace_root: Path, scratch_directory: Path) -> None:
        """Set the working directory and the variables for every command of the trial."""
        (temporary_directory := scratch_directory / "tmp").mkdir()
        (home_directory := scratch_directory / "home").mkdir()
        self._shell.cwd = workspace_root
        self._shell.env = {
            "HOME": str(home_directory),
            "TMPDIR": str(temporary_directory),
            # Bytecode would count as the runner's change, and can hide an edit within one second.
            "PYTHONDONTWRITEBYTECODE": "1",
            **self._task.env,
            "EVALFLEET_TASK": self._task.id,
            "EVALFLEET_TARGET": self._agent.id,
            "EVALFLEET_MODEL": self._agent.model or "",
            "EVALFLEET_THINKING": self._agent.thinking or "",
            "EVALFLEET_TRIAL": str(self._trial_index),
            "EVALFLEET_WORKSPACE": str(workspace_root),
            "EVALFLEET_SUITE_DIR": str(self._suite_directory),
        }

    def _protect_programs(self, extra_paths: Sequence[str] = ()) -> ProtectedPrograms:
        verify, root, env = self._task.verify, self._shell.cwd, self._shell.build_environment({})
        lines = (ShellLine(command, root, env) for command in (*verify.measure, *verify.commands))
        programs = [program for line in lines for program in line.iter_programs()]
        programs += (root / path for path in extra_paths)
        return ProtectedPrograms(root, programs, GlobMatcher(verify.editable_files))

    def _run_agent(self, prompt_path: Path) -> TaskFailedError | None:
        """Run the runner's commands, and return their failure, since the patch is built anyway."""
        runner, prompt = self._task.runner, self._task.runner.prompt or ""
        prompt_path.write_bytes(prompt.encode())
        env = self._agent.env | runner.env
        for name, text in ("EVALFLEET_PROMPT", prompt), ("EVALFLEET_ARGS", json.dumps(runner.args)):
            if len(text.encode()) < _MAX_VARIABLE_BYTES:
                env[name] = text
        step = CommandStep(
            "runner.commands",
            runner.commands or self._agent.commands,
            runner.timeout or self._task.timeout,
            "runner_failed",
            on_record=self._runner_parser.parse_line,
            env=env | {"EVALFLEET_PROMPT_FILE": str(prompt_path)},
            args=runner.args,
        )
        try:
            self._shell.run_step(step)
        except TaskFailedError as failure:
            return failure
        return None

    def _run_verification_commands(self) -> None:
        verify, timeout_seconds = self._task.verify, self._task.timeout
        if verify.measure:
            self._has_run_graders = True
            step = CommandStep("verify.measure", verify.measure, timeout_seconds, "grader_failed")
            self._shell.run_step(replace(step, on_record=self._grader_parser.parse_line))
            self._metrics[results.SOLVED_METRIC] = True
        step = CommandStep("verify.commands", verify.commands, timeout_seconds, "verifier_failed")
        self._shell.run_step(step)

    def _classify_read_path(self, path: str) -> str:
        relative_path = os.path.relpath(self._shell.cwd / path, self._shell.cwd)
        if relative_path.partition("/")[0] == "..":
            return "other"
        if self._decoy_globs.matches_path(relative_path):
            return "decoy"
        return "allowed" if self._allowed_globs.matches_path(relative_path) else "other"

    def build_result(self, failure: TaskFailedError | None) -> TaskResult:
        """Return the result that the trial has if it ends now, with `failure` or as a pass."""
        if failure:
            failure.reason = escape_surrogates(self._redactor.redact_log(failure.reason))
        is_infrastructure_failure = bool(failure and failure.is_infrastructure_failure)
        verified_metrics = self._grader_parser.metrics | self._metrics
        if not is_infrastructure_failure:
            verified_metrics[results.PASS_METRIC] = failure is None
            if self._task.verify.measure:
                # If it were omitted, a runner could raise its solved rate by crashing.
                verified_metrics.setdefault(results.SOLVED_METRIC, False)
        runner_results, usage = self._shell.runner_results, self._runner_parser.usage_by_source
        facts = self._collect_facts(verified_metrics)
        behavior = rules.evaluate_behavior(self._task.behavioral, facts, is_infrastructure_failure)

        usage_metrics, sources_by_metric = results.compute_usage_metrics(usage)
        metrics = verified_metrics | self._runner_parser.tool_metrics | usage_metrics
        if runner_results:
            runner_seconds = sum(result.duration_seconds for result in runner_results)
            metrics[results.LATENCY_METRIC] = round(runner_seconds * 1000, 3)
        if (violation_count := rules.count_safety_violations(behavior)) is not None:
            metrics[results.VIOLATIONS_METRIC] = violation_count
        return {
            **results.build_task_outcome(failure),
            "version": results.TASK_RESULT_VERSION,
            "model": self._agent.model,
            "served": self._runner_parser.served_settings,
            "metrics": metrics,
            "sources": sources_by_metric,
            "accounting": usage,
            "behavior": behavior,
            "facts": facts.build_stored_values(),
            "patch": self._patch,
            "transcript": "".join(result.stdout for result in runner_results),
            "stderr": "".join(result.stderr for result in runner_results),
            "commands": self._shell.command_records,
            "notes": list(self._notes),
        }

    def _collect_facts(self, verified_metrics: TaskMetrics) -> rules.TrialFacts:
        def get_requested_keys(source: str) -> list[str]:
            conditions = [rule.fact for rule in self._task.behavioral.rules]
            return [condition.key for condition in conditions if condition.source == source]

        facts_by_source = {}
        if tool_facts := self._runner_parser.build_tool_facts(get_requested_keys("tool")):
            facts_by_source["tool"] = tool_facts
        if (receipt := self._runner_parser.receipt) is not None:
            facts_by_source["receipt"] = receipt
        if runner_results := self._shell.runner_results:
            transcript = "".join(result.original_stdout for result in runner_results)
            is_complete = not any(result.is_truncated for result in runner_results)
            keys, exit_code = get_requested_keys("transcript"), runner_results[-1].exit_code
            facts = output_parsers.build_transcript_facts(transcript, is_complete, exit_code, keys)
            facts_by_source["transcript"] = facts
        available_sources = [*facts_by_source, *(["grader"] if self._has_run_graders else [])]
        facts_by_source["grader"] = verified_metrics
        return rules.TrialFacts(facts_by_source, available_sources, self._redactor.redact_log)
