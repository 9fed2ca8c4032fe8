"""An in-memory implementation of `Results`, for tests that need no store."""

from functools import partial
from hashlib import sha256

from evals_core.gating.manifest import CallableManifest, LabelSpec, Manifest, collect_case_labels
from evals_core.identity import RunIdentity
from evals_core.results import BindingInfo, Page, RunInfo, TrialPage, collect_case_scores
from evals_core.serialization import ABSENT
from evals_core.targets import CaseFailure
from evals_core.thresholds import Thresholds

FIXED_TIMESTAMP = "2026-01-01T00:00:00.000Z"
INCONCLUSIVE_OUTCOME = {"score": None, "reason": "the judge timed out"}


def make_scorer_key(name):
    return sha256(name.encode()).hexdigest()


def make_manifest(scorers=None, **target):
    """Return a manifest. `scorers` has each scorer's fields by name, and `target` the target's."""
    entries = [
        CallableManifest(make_scorer_key(name), **fields)
        for name, fields in (scorers or {}).items()
    ]
    return Manifest(
        CallableManifest(**{"key": "t"} | target), {entry.key: entry for entry in entries}
    )


class InMemoryRun:
    """`scores` maps each scorer's name to an outcome for each case, or to a tuple of its trials.

    `errors_by_row` has the target's errors. `fields` has columns such as `metadata` or `output`.
    Every scorer's label is the column `expected`, if there is one.
    """

    thresholds = Thresholds()

    def __init__(
        self,
        scores,
        *,
        case_names=None,
        step_key="s",
        errors_by_row=None,
        page_size=1000,
        fields=None,
        sampling=None,
        run_id="r1",
        suite="demo",
        manifest=None,
        **info,
    ):
        self.scores = {
            name: [outcome if isinstance(outcome, tuple) else (outcome,) for outcome in column]
            for name, column in scores.items()
        }
        first_column = next(iter(self.scores.values()))
        self.case_names = case_names or [f"case-{row}" for row in range(len(first_column))]
        self.step_key, self.errors_by_row, self.page_size = step_key, errors_by_row or {}, page_size
        self.fields = fields or {}
        self.suite, self.manifest = suite, manifest or Manifest()
        bindings = [
            BindingInfo(name, make_scorer_key(name), (sampling or {}).get(name, "all"))
            for name in scores
        ]
        self.info = RunInfo(
            suite,
            RunIdentity(run_id, FIXED_TIMESTAMP),
            info.pop("variant", "default"),
            len(first_column),
            len(first_column[0]),
            bindings,
            **info,
        )
        self.scorer_names = self.info.scorer_names
        self.source_run = run_id, self.info.variant

    def iter_pages(self):
        for start in range(0, len(self.case_names), self.page_size):
            rows = range(start, min(start + self.page_size, len(self.case_names)))
            trials = [self._build_trial_page(rows, trial) for trial in range(self.info.trial_count)]
            yield Page(
                [self.case_names[row] for row in rows],
                trials,
                partial(self._get_field_values, rows),
            )

    def iter_in_name_order(self, get_rows):
        rows = (row for page in self.iter_pages() for row in get_rows(page))
        return iter(sorted(rows, key=lambda row: row[0]))

    def iter_case_scores(self):
        return self.iter_in_name_order(partial(collect_case_scores, self.info))

    def iter_case_labels(self):
        spec = LabelSpec.from_binding(self.fields.keys() & {"expected"}, [], None)
        specs = dict.fromkeys(self.scorer_names, spec) if spec else {}
        return self.iter_in_name_order(partial(collect_case_labels, self.info, specs))

    def _build_trial_page(self, rows, trial):
        def make_outcome(row, outcome):
            if row in self.errors_by_row:
                return None
            return float(outcome) if isinstance(outcome, int) else outcome

        return TrialPage(
            [None if row in self.errors_by_row else self.step_key for row in rows],
            [
                [make_outcome(row, column[row][trial]) for row in rows]
                for column in self.scores.values()
            ],
            {
                row - rows.start: CaseFailure(
                    "executor", self.errors_by_row[row], f"cases[{self.case_names[row]!r}]"
                )
                for row in rows
                if row in self.errors_by_row
            },
        )

    def _get_field_values(self, rows, name, trial):
        return [self.fields[name][row] if name in self.fields else ABSENT for row in rows]


MARKUP_NAMES = [
    "<script>alert(1)</script>",
    '"><img src=x onerror=alert(1)>',
    "a | b \\| `c` **d** _e_ ~~f~~",
    "[g](http://example.com) ![h](i) <http://example.com> &amp;",
    "# {{ 7 * 7 }} ]]> @someone :smile:",
    "1. =SUM(A1)",
]
MARKUP_TEXT = "</pre></details><b>x</b> | \x1b[2J\x00\x07\x9b\r\n\u2028 ]]> \ud83d end"


def make_runs_with_markup():
    """Return a run and its baseline, with markup or control characters in all user text."""
    case_count, scorer_names = len(MARKUP_NAMES), (MARKUP_NAMES[0], MARKUP_NAMES[2])
    texts = [MARKUP_TEXT] * case_count
    options = {"case_names": MARKUP_NAMES, "suite": MARKUP_NAMES[1]}
    run = InMemoryRun(
        {
            scorer_names[0]: [{"score": 0.0, "reason": MARKUP_TEXT}] * case_count,
            scorer_names[1]: [{"score": None, "reason": MARKUP_TEXT}] * case_count,
        },
        step_key="new",
        run_id=MARKUP_NAMES[3],
        fields={
            "input": [{MARKUP_TEXT: MARKUP_TEXT}] * case_count,
            "output": texts,
            "expected": texts,
            "metadata": [{"tag": MARKUP_TEXT}] * case_count,
        },
        **options,
    )
    outputs = {"output": [f"<i>{MARKUP_TEXT}"] * case_count}
    return run, InMemoryRun(
        {name: [1] * case_count for name in scorer_names}, fields=outputs, **options
    )
