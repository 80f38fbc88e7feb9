import pytest

from tests.support.jobs import Job, labelled, sums, write_rows

SCORER = "def length(prompt, completion, row):\n    return len(completion) / 10\n"


@pytest.fixture(scope="session")
def tuned(tmp_path_factory, tiny):
    """A run with an instruction, its own column names and metrics, whose replies end at different lengths."""
    folder, rows = tmp_path_factory.mktemp("tuned"), [{"q": row["prompt"], "a": row["completion"]} for row in sums(32)]
    (folder / "score.py").write_text(SCORER)
    write_rows(folder / "held.jsonl", rows[24:])
    metrics = [
        {"type": "chrf"},
        {"type": "regex", "pattern": "It is"},
        {"type": "python", "function": "score.py:length"},
    ]
    data = {
        "validation": [{"path": "held.jsonl"}],
        "columns": {"prompt": "q", "completion": "a"},
        "instruction": "Add.",
    }
    return Job(
        folder,
        tiny("qwen2"),
        rows[:24],
        adapter={"type": "dora", "trainEmbeddings": True},
        data=data,
        training={"maxSteps": 18, "learningRate": 2e-2},
        evaluation={"beforeTraining": True, "every": 18, "metrics": metrics, "maxNewTokens": 12},
    ).run()


@pytest.fixture(scope="session")
def classifier(tmp_path_factory, bert):
    spec = {"data": {"validationFraction": 0.5}, "evaluation": {"beforeTraining": True, "every": 100}}
    return Job(tmp_path_factory.mktemp("classifier"), bert, labelled(24), task="classify", **spec).run()
