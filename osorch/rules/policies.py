"""Decides when a batch's policy stops its unfinished children."""

from collections import Counter
from dataclasses import dataclass, field

from osorch.contracts.delegation import Policy
from osorch.contracts.results import State


@dataclass
class BatchTally:
    policy: Policy
    size: int
    quorum: int
    _counts: Counter[State] = field(default_factory=Counter, init=False)

    def count_child(self, state: State) -> None:
        """Count a child that has reached the terminal `state`."""
        self._counts[state] += 1

    @property
    def unfinished_count(self) -> int:
        return self.size - self._counts.total()

    def find_stop_reason(self) -> str | None:
        completed_count = self._counts[State.COMPLETED]
        if self.policy == "fail_fast" and self._counts[State.FAILED]:
            return "A sibling failed, and the batch's policy is fail_fast."
        if self.policy == "quorum" and completed_count >= self.quorum:
            return f"The batch reached its quorum of {self.quorum}."
        if self.policy == "quorum" and completed_count + self.unfinished_count < self.quorum:
            return f"The batch can no longer reach its quorum of {self.quorum}."
        return None
