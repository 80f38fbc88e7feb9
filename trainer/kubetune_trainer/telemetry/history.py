"""The lines of metrics.jsonl. They are part of each checkpoint, so a resume neither repeats nor loses one."""

from collections import deque

from kubetune_api.records import EvaluationRecord, Progress, StepRecord

_RECENT_STEPS = 20


class History:
    def __init__(self, total_steps: int) -> None:
        self.total_steps = total_steps
        self.evaluations: dict[str, EvaluationRecord] = {}
        """The last evaluation of each split."""
        self.scorers: dict[int, dict[str, str]] = {}
        """By step, the scorers of its last evaluation."""
        self._lines: list[str] = []
        self._recent: deque[StepRecord] = deque(maxlen=_RECENT_STEPS)

    @property
    def step(self) -> int:
        return self._recent[-1].step if self._recent else 0

    @property
    def evaluated(self) -> bool:
        """Whether the current step has had its evaluation."""
        return "validation" in self.evaluations and self.evaluations["validation"].step == self.step

    def add(self, record: StepRecord | EvaluationRecord) -> None:
        self._lines.append(record.to_json() + "\n")
        if isinstance(record, StepRecord):
            self._recent.append(record)
        else:
            self.evaluations[record.split] = record
            self.scorers[record.step] = record.scorers or {}

    def text(self) -> str:
        return "".join(self._lines)

    def progress(self) -> Progress:
        eval_loss = self.evaluations["validation"].loss if "validation" in self.evaluations else None
        if not self._recent:
            return Progress(total_steps=self.total_steps, eval_loss=eval_loss)
        seconds = sum(record.seconds for record in self._recent)
        return Progress(
            step=self.step,
            total_steps=self.total_steps,
            loss=self._recent[-1].loss,
            eval_loss=eval_loss,
            tokens_per_second=round(sum(record.tokens for record in self._recent) / seconds, 1),
            eta_seconds=round((self.total_steps - self.step) * seconds / len(self._recent)),
        )
