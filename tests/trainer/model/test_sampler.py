"""The batched sampler, against transformers' generate on one prompt at a time."""

import numpy as np
import pytest
import torch

from kubetune_trainer.data.rows import Row
from kubetune_trainer.model.forward.decoder import DecoderRunner
from kubetune_trainer.model.generation.decoding import Decoding
from kubetune_trainer.model.generation.sampler import Sampler, StoppedError
from tests.support.models import ARCHITECTURES, save_tiny_model
from tests.support.reference import stock_model

STOPS = list(range(0, 320, 9))  # so that the replies end at many different lengths
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [3.0] * 4}
OTHERS = {
    "dynamic": ("llama", {"max_position_embeddings": 16, "rope_parameters": {"rope_type": "dynamic", "factor": 4.0}}),
    "longrope": ("phi3", {"original_max_position_embeddings": 16, "rope_parameters": LONGROPE}),
    "softcap": ("gemma2", {"head_dim": 8, "sliding_window": 5}),
}


def prompts(copies=1):
    draws = np.random.default_rng(0)
    system = draws.integers(6, 320, 5)
    distinct = [np.append(system, draws.integers(6, 320, length)) for length in (9, 1, 4, 14, 4, 0)]
    return [Row(ids, ids, seed=seed) for seed, ids in enumerate(ids for ids in distinct for _ in range(copies))]


def sampler_of(folder, **options):
    return Sampler(DecoderRunner(stock_model(folder), torch.float32), **options)


def lists(replies):
    return [reply.tolist() for reply in replies]


@pytest.mark.parametrize("name", [*ARCHITECTURES, *OTHERS])
def test_greedy_replies_are_those_of_transformers(tiny, tmp_path, name):
    architecture, config = OTHERS.get(name, (name, None))
    folder = save_tiny_model(tmp_path, architecture, **ARCHITECTURES["qwen2"] | config) if config else tiny(name)
    expected = []
    for row in prompts():
        ids = torch.from_numpy(row.input_ids)[None]
        settings = {"max_new_tokens": 12, "eos_token_id": STOPS, "pad_token_id": 1, "do_sample": False}
        output = stock_model(folder).generate(ids, attention_mask=torch.ones_like(ids), **settings)
        expected += [output[0, ids.shape[1] :].tolist()] * 2
    assert lists(sampler_of(folder, pass_tokens=24).sample(prompts(2), Decoding(12, STOPS))) == expected


@pytest.mark.parametrize("architecture", ["llama", "lfm2"])
def test_a_sample_follows_from_its_seed_and_not_from_its_batch(tiny, architecture):
    sampler, rows, decoding = sampler_of(tiny(architecture)), prompts(3), Decoding(10, STOPS, 1.5, 0.9)
    together = lists(sampler.sample(rows, decoding))
    assert len({tuple(reply) for reply in together}) > 15
    assert lists(sampler.sample(rows[::-1], decoding))[::-1] == together
    sampler.most_rows = 2
    assert lists(sampler.sample(rows, decoding)) == together


def test_a_shared_start_is_computed_once_and_a_finished_row_no_more(tiny):
    sampler, seen = sampler_of(tiny()), []
    sampler.runner.model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: seen.append(ids[0].numel()))
    replies = sampler.sample(prompts(4), Decoding(20, STOPS, 1))
    assert seen[0] == 5 + 9 + 1 + 4 + 14 + 4
    assert sum(seen[1:]) == sum(len(reply) - 1 for reply in replies) < 24 * (len(seen) - 1)


@pytest.mark.parametrize(
    ("temperature", "top_p", "expected"),
    [(1, 1, [0.1, 0, 0.5, 0.05, 0.35]), (0.5, 1, [0.026, 0, 0.649, 0.007, 0.318]), (1, 0.8, [0, 0, 0.588, 0, 0.412])],
)
def test_tokens_are_drawn_with_their_probabilities(temperature, top_p, expected):
    logits, generator = torch.tensor([0.1, 0, 0.5, 0.05, 0.35]).log().expand(20_000, -1), np.random.default_rng(0)
    shares = Decoding(1, [], temperature, top_p).choose(logits, [generator] * 20_000).bincount(minlength=5) / 20_000
    assert shares.tolist() == pytest.approx(expected, abs=0.01)
    assert not shares[torch.tensor(expected) == 0].any()


def test_a_reply_ends_where_the_positions_do(tiny):
    replies = sampler_of(tiny("gpt2"), longest_input=22).sample(prompts(), Decoding(10, []))
    assert [len(reply) for reply in replies] == [8, 10, 10, 3, 10, 10]


def test_it_stops_between_two_tokens_when_told_to(tiny):
    answers = iter([False] * 4 + [True])
    with pytest.raises(StoppedError):
        sampler_of(tiny()).sample(prompts(), Decoding(100, []), lambda: next(answers))


def test_a_batch_that_runs_out_of_memory_is_halved(tiny):
    sampler, decoding = sampler_of(tiny()), Decoding(8, STOPS, 1)
    expected, decode = lists(sampler.sample(prompts(2), decoding)), sampler.runner.decode

    def limited(tokens, *arguments):
        if len(tokens) > 3:
            raise torch.OutOfMemoryError
        return decode(tokens, *arguments)

    sampler.runner.decode = limited
    assert lists(sampler.sample(prompts(2), decoding)) == expected
