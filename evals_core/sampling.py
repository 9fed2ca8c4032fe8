"""Sampling policies, which select a binding's jobs deterministically by hash."""

from collections.abc import Mapping
from dataclasses import dataclass
from hashlib import sha256
from typing import Any, Literal

from evals_core.errors import InvalidSuiteError
from evals_core.serialization import to_sorted_json
from evals_core.text import format_repr


@dataclass(frozen=True)
class Sample:
    """A deterministic fraction of a binding's jobs.

    Attributes:
        ratio: The fraction to select, from 0 to 1.
        seed: Part of the hash. Another seed selects other jobs.
        by: Whether the step key or the case name is hashed. With "case", the same cases stay
            selected when the target changes.
    """

    ratio: float
    seed: str | int = ""
    by: Literal["step", "case"] = "step"

    def includes_job(self, scorer_key: str, case: str, step_key: str) -> bool:
        """Return whether the sample selects a job.

        Args:
            scorer_key: The key of the job's scorer.
            case: The name of the job's case.
            step_key: The step key of the output to be scored.
        """
        text = to_sorted_json([str(self.seed), scorer_key, case if self.by == "case" else step_key])
        return int.from_bytes(sha256(text.encode()).digest()[:8]) < self.ratio * 2**64


SamplingPolicy = Literal["all", "none"] | Sample


def format_sampling(policy: SamplingPolicy | Mapping[str, Any]) -> str:
    """Return the text of `policy` that is hashed into a stored binding's digest.

    Changing this text prevents stored runs from resuming.
    """
    if isinstance(policy, Sample):
        return f"Sample(ratio={policy.ratio!r}, seed={policy.seed!r}, by={policy.by!r})"
    return repr(policy)


def validate_sampling(policy: Any) -> SamplingPolicy:
    """Return `policy`, with a mapping converted to a Sample, or raise InvalidSuiteError."""
    if policy in ("all", "none"):
        return "all" if policy == "all" else "none"
    if isinstance(policy, Mapping) and {"ratio"} <= policy.keys() <= {"ratio", "seed", "by"}:
        policy = Sample(**policy)
    if (
        isinstance(policy, Sample)
        and type(policy.ratio) in (int, float)  # a subclass's repr would change the digest
        and 0 <= policy.ratio <= 1
        and type(policy.seed) in (str, int)
        and policy.by in ("step", "case")
    ):
        return policy
    raise InvalidSuiteError(
        f'{format_repr(policy)} is not a sampling policy. Use "all", "none", or a `ratio` from '
        '0 to 1 with an optional `seed` and a `by` of "step" or "case".',
        path="sampling",
    )
