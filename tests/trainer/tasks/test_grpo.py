"""GRPO: against TRL on the same tokens, and through interruptions."""

import json
import re
import signal

import datasets
import pytest
import torch
from safetensors.torch import load_file

from kubetune_trainer.data.rows import Rows
from kubetune_trainer.model.forward.decoder import DecoderRunner
from kubetune_trainer.model.generation.sampler import Sampler
from kubetune_trainer.runtime.world import World
from kubetune_trainer.tasks.grpo import GroupRelativePolicy
from kubetune_trainer.training.micro_batches import MicroBatcher
from tests.support.experts import MIXTURES
from tests.support.faults import MidStep, power_cut, terminate_the_command, terminate_this_process
from tests.support.jobs import GRADIENT_STEP, STEADY, sums
from tests.support.reference import assert_same_metrics, assert_stepped_by_the_gradient, stock_model
from tests.support.rewards import GRPO, REWARDS, During, KeepReplies, grpo_job, questions
from tests.trainer.parallel.test_strategies import STRATEGIES, under

LONGER = {"relora": {"every": 2}, "training": {"epochs": 2, "beta": 0.1, "learningRate": 1e-3} | STEADY}


@pytest.mark.parametrize(("beta", "temperature"), [(0, 1), (0.5, 0.7)])
def test_loss_and_gradients_match_trl(tiny, tmp_path, beta, temperature):
    """At the second step, where the model is no longer its reference."""
    import trl

    rewards = [*GRPO["rewards"], {"type": "regex", "pattern": "[0-9]", "weight": -0.25 * bool(beta)}]
    sampling = {"generations": 4, "maxNewTokens": 24, "temperature": temperature}
    settings = {"adapter": {"type": "none"}, "data": {"shuffle": False}, "rewards": rewards, "sampling": sampling}
    this = grpo_job(tmp_path, tiny(), 4, training=GRADIENT_STEP | {"beta": beta}, **settings)
    one = this.run(output="one")
    two = this.run("--set", "training.epochs=2", output="two", fault=KeepReplies(tmp_path / "replies"))
    prompts, replies = json.loads((tmp_path / "replies").read_text().splitlines()[1])
    assert len(set(map(len, replies))) > 1

    class OnOurTokens(trl.GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *_, **__):
            assert prompt_ids == prompts
            return replies, None, None

    def letters(completions, number, **_):
        exec(REWARDS, names := {})
        return [names["letters"]("", c[0]["content"], {"number": n}) for c, n in zip(completions, number, strict=True)]

    def digit(completions, **_):
        return [float(bool(re.search("[0-9]", completion[0]["content"]))) for completion in completions]

    rows = [row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in questions(4)]
    tokenizer = this.base.tokenizer
    tokenizer.eos_token = "<|end|>"
    options = {"use_cpu": True, "bf16": False, "report_to": "none", "gradient_checkpointing": False}
    options |= {"num_generations": 4, "per_device_train_batch_size": 16, "reward_weights": [1, rewards[1]["weight"]]}
    config = trl.GRPOConfig(str(tmp_path / "trl"), beta=beta, temperature=temperature, **options)
    trainer = OnOurTokens(
        stock_model(tiny()), [letters, digit], config, datasets.Dataset.from_list(rows), None, tokenizer
    )
    trainer.model.load_state_dict(stock_model(one / "model").state_dict())
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    loss = trainer.compute_loss(
        trainer.model, trainer._generate_and_score_completions([r for r in rows for _ in range(4)])
    )
    loss.backward()
    theirs, ours = trainer._metrics["train"], two.steps[1]
    assert ours["loss"] == pytest.approx(loss.item(), abs=1e-5)
    assert ours["reward"] == pytest.approx(theirs["reward"][0], abs=1e-6)
    assert ours["completionTokens"] == theirs["completions/mean_length"][0]
    assert ours["metrics"] == pytest.approx(
        {"letters": theirs["rewards/letters/mean"][0], "regex": theirs["rewards/digit/mean"][0]}
    )
    assert ours.get("kl") == (pytest.approx(theirs["kl"][0], abs=1e-5) if beta else None)
    assert_stepped_by_the_gradient(trainer.model, stock_model(two / "model"))


def test_a_prompt_is_computed_once_and_a_group_of_equal_rewards_not_at_all(tiny, tmp_path):
    class Policy(Sampler):
        def stop_if_signalled(self):
            pass

    this, seen = grpo_job(tmp_path, tiny(), 4), []
    prompts, objective = this.encoded()[0], GroupRelativePolicy(this.base)
    runner = DecoderRunner(stock_model(tiny()), torch.float32)
    batch = objective.batch(Policy(runner), 1, Rows.of(prompts))
    runner.model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: seen.append(ids[0].numel()))
    batcher = MicroBatcher(World.alone(), 0, False, 130, False, None)
    for part in batcher.split(batch.rows, batch.groups):
        objective.loss(runner, *batcher.load(batch.rows, batch.weights, 1, part))
    assert len(seen) == 3
    assert sum(seen) <= sum(row.length for row in prompts[1:]) + batch.rows.supervised[4:].sum()


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, tiny):
    return grpo_job(tmp_path_factory.mktemp("unbroken"), tiny(), **LONGER).run()


def test_the_reference_stays_the_starting_model_through_a_merge(unbroken):
    first, *later = unbroken.column("kl")
    assert first == pytest.approx(0, abs=1e-9)
    assert later[1] > later[0] > 1e-5  # Step 3 follows the merge.
    best, worst = unbroken.steps[0]["samples"]
    assert best["prompt"] == worst["prompt"]
    assert best["scores"]["letters"] > worst["scores"]["letters"]


@pytest.mark.sampled
@pytest.mark.parametrize("action", [power_cut, terminate_this_process])
@pytest.mark.parametrize("phase", ["sampling", "scoring", "updating"])
def test_an_interrupted_run_ends_identical(tiny, tmp_path, unbroken, phase, action):
    this = grpo_job(tmp_path, tiny(), checkpoint={"every": 2}, **LONGER)
    fault = MidStep(4, action) if phase == "updating" else During(phase, 4, action)
    this.start(fault=fault).expect(-signal.SIGKILL if action is power_cut else 75)
    assert this.run_at().checkpoints[-1] == (2 if action is power_cut else 4 if phase == "updating" else 3)
    assert this.run().outcome == unbroken.outcome


def test_a_stream_loses_no_prompt_when_sampling_is_abandoned(tiny, tmp_path):
    this = grpo_job(tmp_path, tiny(), 12, data={"streaming": True}, training={"maxSteps": 3})
    this.start("--processes", 2, fault=During("sampling", 2, terminate_the_command)).expect(75)
    assert this.run_at().checkpoints == [1]
    assert this.run("--processes", 2).outcome == this.run("--processes", 2, output="unbroken").outcome


@pytest.mark.sampled
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_two_processes_agree_with_one(tiny, tmp_path, unbroken, strategy):
    run = grpo_job(tmp_path, tiny(), **LONGER).run(*under(strategy, 2))
    assert run.column("samples") == unbroken.column("samples")
    assert_same_metrics(run, unbroken)
    torch.testing.assert_close(*(load_file(r / "model/model.safetensors") for r in (run, unbroken)), atol=1e-5, rtol=0)


@pytest.mark.sampled
@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "zero2", "zero3"])
def test_a_reward_that_never_varies_is_pointed_out_and_changes_nothing(tiny, tmp_path, strategy):
    this = grpo_job(tmp_path, tiny(), 12, REWARDS.replace("% 4", "% 1"))
    assert "The reward letters has been the same for all replies" in this.start(*under(strategy, 2)).expect(0).err
    assert this.run_at().column("gradNorm") == [0] * 3


@pytest.mark.sampled
@pytest.mark.parametrize(
    "adapter",
    [{"type": kind, "rank": 4} for kind in ("lora", "dora", "mora", "asymmetric")] + [{"type": "none"}],
    ids=lambda adapter: adapter["type"],
)
def test_every_adapter_raises_the_reward_in_bfloat16(tiny, tmp_path, adapter):
    data = {"validationFraction": 0.25}
    evaluation = {"beforeTraining": True, "every": 99, "require": [{"metric": "reward", "atLeast": 0}]}
    training = {"maxSteps": 16, "learningRate": 0.01}
    settings = {"adapter": adapter, "model": {"dtype": "bfloat16"}, "data": data, "evaluation": evaluation}
    settings["sampling"] = {"generations": 64, "maxNewTokens": 1}  # So the rise does not hang on a few draws.
    run = grpo_job(tmp_path, tiny(), 16, REWARDS.replace("% 4 == 0", "< 0"), training=training, **settings).run()
    assert [line["step"] for line in run.evaluations] == [0, 16]
    assert all(line["reward"] == -line["loss"] == line["metrics"]["letters"] for line in run.evaluations)
    assert sum(run.column("reward")[-4:]) > 1.2 * sum(run.column("reward")[:4])


def test_adalora_draws_the_same_first_replies_and_adds_its_penalty(tiny, tmp_path, unbroken):
    run = grpo_job(tmp_path, tiny(), adapter={"type": "adalora", "rank": 4}, training={"maxSteps": 4}).run()
    assert run.steps[0]["samples"] == unbroken.steps[0]["samples"]
    assert run.steps[0]["loss"] > unbroken.steps[0]["loss"] + 0.5


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("1 / 0", "rewards.py, line 3: ZeroDivisionError"),
        ("float('nan')", "returned nan, not a finite number"),
        ("__import__('time').sleep(999)", "gave no score in 1 seconds"),
    ],
)
def test_a_broken_reward_stops_the_run_with_the_row(tiny, tmp_path, body, message):
    code = f"\ndef letters(prompt, completion, row):\n    return {body} if row['number'] == 5 else 0\n"
    this = grpo_job(tmp_path, tiny(), 8, code)
    told = this.start("--processes", 2, "--set", "rewards[0].timeoutSeconds=1").expect(2).err
    assert "train.jsonl, line 6: rewards[0]" in told
    assert message in told


def test_a_row_that_a_reward_cannot_score_is_refused_before_training(job):
    rows = [*sums(7), {"prompt": "What is 1 plus 1?", "completion": None}]
    this = job(rows, task="grpo", rewards=[{"type": "chrf"}])
    assert "line 8: rewards[0]: chrf compares" in this.start(fault=MidStep(1, power_cut)).expect(2).err
    assert not (this.run_at() / "run.json").exists()


def test_groups_of_equal_rewards_still_have_their_balancing_loss(tiny, tmp_path):
    base = tiny("mixtral", **MIXTURES["mixtral"], output_router_logits=True)
    (step,) = grpo_job(tmp_path, base, 4, REWARDS.replace("% 4", "% 1")).run().steps
    assert step["metrics"]["routerLoss"] > 1
    assert step["gradNorm"] > 0
