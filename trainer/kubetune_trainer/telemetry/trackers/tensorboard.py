"""TensorBoard. As with metrics.jsonl, each attempt writes the whole history anew, so no step is drawn twice."""

import shutil
import textwrap
from collections.abc import Sequence

from torch.utils.tensorboard import SummaryWriter

from kubetune_api.records import EvaluationRecord, Outcome, Sample
from kubetune_trainer.telemetry.trackers.connection import Line, TrackedRun, scalars, section


class Client:
    held = 0

    def __init__(self, run: TrackedRun) -> None:
        shutil.rmtree(run.folder / "tensorboard", ignore_errors=True)
        self._writer = SummaryWriter(str(run.folder / "tensorboard"), purge_step=0)

    def send(self, first: int, lines: Sequence[Line]) -> None:
        for line in lines:
            for name, value in scalars(line).items():
                self._writer.add_scalar(name, value, line.step)
            worst = line.worst if isinstance(line, EvaluationRecord) else None
            for name, samples in {"samples": line.samples, "worst": worst}.items():
                if samples:  # Indented, it is shown as it is, and not as Markdown.
                    text = textwrap.indent("\n\n".join(map(_text_of, samples)), "    ")
                    self._writer.add_text(f"{section(line)}/{name}", text, line.step)
        self._writer.flush()

    def close(self, outcome: Outcome) -> None:
        self._writer.close()


def _text_of(sample: Sample) -> str:
    lines = [sample.prompt, f"-> {sample.generated}"]
    if sample.scores:
        lines += [f"expected: {sample.expected}"] if sample.expected else []
        lines.append(", ".join(f"{name} {value:.4g}" for name, value in sample.scores.items()))
    return "\n".join(lines)
