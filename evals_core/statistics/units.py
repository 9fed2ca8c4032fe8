"""Sampling units: a bounded number of independent groups, over which cases are summed.

Any sum over cases is a sum over units, so its variance can be estimated from the units alone, in
constant memory. A unit is one case or one cluster, until there are more of those than units.
"""

import math
from collections import Counter
from collections.abc import Sequence
from functools import cache
from random import Random

from evals_core.statistics.grouping import MAX_CLUSTERS

MAX_UNIT_COUNT = 256
_UNIT_INDEXES = range(MAX_UNIT_COUNT)


class UnitAssigner:
    """Assigns cases to units. Equal sequences of cases get equal units, however they are batched.

    Assignment is random, since taking turns would balance the units of a sorted file, and so hide
    the variance between its parts.

    Attributes:
        case_count: The number of cases that were assigned.
        sizes: The number of cases in each unit that has any.
        is_clustered: Whether the cases have cluster ids.
    """

    def __init__(self) -> None:
        self.case_count = 0
        self.sizes = Counter[int]()
        self.is_clustered = False
        self._random = Random(0)

    def assign_units(self, case_count: int, cluster_ids: Sequence[int] | None) -> list[int]:
        """Return the units of the next `case_count` cases. The cases of a cluster share one."""
        if cluster_ids is None:
            units = list(_UNIT_INDEXES[self.case_count : self.case_count + case_count])
            units += self._random.choices(_UNIT_INDEXES, k=case_count - len(units))
        else:
            units = list(map(_list_cluster_units().__getitem__, cluster_ids))
            self.is_clustered = True
        self.case_count += case_count
        self.sizes.update(units)
        return units

    @property
    def effective_count(self) -> float:
        """The number of units of equal size that would be as informative."""
        sizes = list(self.sizes.values())
        return self.case_count**2 / math.sumprod(sizes, sizes) if sizes else 0

    @property
    def independent_count(self) -> float:
        """The number of independent observations: cases, or effective clusters."""
        return self.effective_count if self.is_clustered else self.case_count

    @property
    def degrees_of_freedom(self) -> int:
        """The degrees of freedom of a variance over the units, which are 0 for a single unit."""
        return max(1, round(self.effective_count) - 1) if len(self.sizes) > 1 else 0


@cache
def _list_cluster_units() -> list[int]:
    return [*_UNIT_INDEXES, *Random(0).choices(_UNIT_INDEXES, k=MAX_CLUSTERS)]
