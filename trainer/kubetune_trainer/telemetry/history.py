"""The lines of metrics.jsonl. They are part of each checkpoint, so a resume neither repeats nor loses one."""

import math
from collections import deque

from kubetune_api.records import EvaluationRecord, Progress, StepRecord, parse_metrics
from kubetune_api.spec.running import EarlyStopping

_RECENT_STEPS = 20


class History:
    def __init__(self, total_steps: int, early_stopping: EarlyStopping | None = None) -> None:
        self.total_steps, self._early_stopping = total_steps, early_stopping
        self.evaluations: dict[str, EvaluationRecord] = {}
        """The last of each split."""
        self.kept_step: int | None = None
        """Of the best evaluation that early stopping has seen, even if that has been turned off since."""
        self._lowest, self._waited = math.inf, 0
        self.tokens = 0
        self._lines: list[str] = []
        self._recent: deque[StepRecord] = deque(maxlen=_RECENT_STEPS)

    @property
    def step(self) -> int:
        return self._recent[-1].step if self._recent else 0

    @property
    def evaluated(self) -> bool:
        """Whether the current step has had its evaluation."""
        return "validation" in self.evaluations and self.evaluations["validation"].step == self.step

    @property
    def best_step(self) -> int | None:
        return self.kept_step if self._early_stopping else None

    @property
    def out_of_patience(self) -> bool:
        return self._early_stopping is not None and self._waited >= self._early_stopping.patience

    def judged(self, record: EvaluationRecord) -> EvaluationRecord:
        """Marked for early stopping. The untrained model is no candidate."""
        is_candidate = self._early_stopping and record.step
        return record.model_copy(update={"best": record.loss < self._lowest}) if is_candidate else record

    def add(self, record: StepRecord | EvaluationRecord) -> None:
        self._lines.append(record.to_json() + "\n")
        if isinstance(record, StepRecord):
            self._recent.append(record)
            self.tokens += record.tokens
        else:
            self.evaluations[record.split] = record
            if record.best is not None:
                threshold = self._early_stopping.threshold if self._early_stopping else 0
                self._waited = 0 if record.loss < self._lowest - threshold else self._waited + 1
            if record.best:
                self._lowest, self.kept_step = record.loss, record.step

    def text(self) -> str:
        return "".join(self._lines)

    def load(self, text: str) -> None:
        for record in parse_metrics(text):
            self.add(record)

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
