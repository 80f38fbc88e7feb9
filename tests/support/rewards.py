"""A GRPO job on a tiny model, and faults for its sampling and scoring."""

import json
from dataclasses import dataclass
from pathlib import Path

from kubetune_trainer.model.generation.decoding import Decoding
from kubetune_trainer.model.generation.sampler import Sampler
from kubetune_trainer.scoring.scorers import Scorers
from kubetune_trainer.training.trainer import Trainer
from tests.support.faults import save_at_once
from tests.support.jobs import Job, sums

# The first of every four prompts gives all its replies one reward.
REWARDS = """
def letters(prompt, completion, row):
    return 0.5 if row["number"] % 4 == 0 else sum(map(str.isalpha, completion)) / 10
"""
GRPO = {
    "task": "grpo",
    "rewards": [{"type": "python", "name": "letters", "function": "rewards.py:letters"}],
    "sampling": {"generations": 4, "maxNewTokens": 10},
}


def questions(count):
    return [{"prompt": row["prompt"], "number": number} for number, row in enumerate(sums(count))]


def grpo_job(folder, model, count=8, code=REWARDS, /, **spec):
    job = Job(folder, model, questions(count), **GRPO | spec)
    (folder / "rewards.py").write_text(code)
    return job


@dataclass
class KeepReplies:
    """Writes a line for each call of the sampler: its prompts and its replies, as tokens."""

    path: Path

    def __call__(self):
        sample = Sampler.sample

        def watched(sampler, prompts, *arguments):
            replies = sample(sampler, prompts, *arguments)
            with self.path.open("a") as file:
                print(json.dumps([[p.input_ids.tolist() for p in prompts], [r.tolist() for r in replies]]), file=file)
            return replies

        Sampler.sample = watched


@dataclass
class During:
    """Acts on the last rank, at the third token or the third score of a step."""

    phase: str
    step: int
    action: object

    def __call__(self):
        save_at_once()
        owner, name = {"sampling": (Decoding, "choose"), "scoring": (Scorers, "score")}[self.phase]
        train_step, original, calls = Trainer.train_step, getattr(owner, name), []

        def counted(*arguments):
            calls.append(None)
            if len(calls) == 3:
                self.action()
            return original(*arguments)

        def watched(trainer, step, *arguments):
            if (step, trainer.world.rank) == (self.step, trainer.world.size - 1):
                setattr(owner, name, counted)
            return train_step(trainer, step, *arguments)

        Trainer.train_step = watched
