from hypothesis import given
from hypothesis import strategies as st

from kubetune_api.runid import differences, run_id
from kubetune_api.spec import Spec

SMALLEST = {"model": {"name": "team/model"}, "data": {"train": [{"path": "train.jsonl"}]}}
DEFINING = st.fixed_dictionaries(
    {"model": st.just(SMALLEST["model"]), "data": st.just(SMALLEST["data"])},
    optional={
        "adapter": st.sampled_from(
            [{}, {"type": "none"}, {"rank": 16}, {"rank": 8}, {"alpha": 32.0}, {"type": "lora"}]
        ),
        "training": st.fixed_dictionaries(
            {},
            optional={
                "learningRate": st.sampled_from([2e-4, 2e-5, 1, 1.0]),
                "epochs": st.sampled_from([1, 1.0, 2]),
                "seed": st.sampled_from([42, 0]),
            },
        ),
    },
)


def spec(values):
    return Spec.model_validate(values)


def reordered(value):
    return {key: reordered(value[key]) for key in reversed(value)} if isinstance(value, dict) else value


def test_a_run_id_never_changes_between_releases():
    assert run_id(spec(SMALLEST)) == "6434abee0a"
    assert (
        run_id(spec(SMALLEST | {"adapter": {"rank": 8}, "training": {"learningRate": 3e-4, "epochs": 2}}))
        == "f4d3359a9f"
    )


@given(DEFINING)
def test_spelling_out_defaults_and_reordering_keys_change_nothing(values):
    assert run_id(spec(values)) == run_id(spec(spec(values).resolved())) == run_id(spec(reordered(values)))


@given(DEFINING)
def test_how_to_run_it_changes_nothing(values):
    running = {"checkpoint": {"every": 5}, "runtime": {"microBatchTokens": 9}, "cluster": {"nodes": 4}, "suspend": True}
    assert run_id(spec(values | running)) == run_id(spec(values))


@given(DEFINING, DEFINING)
def test_ids_differ_exactly_when_the_resolved_specs_do(one, other):
    one, other = spec(one), spec(other)
    assert (run_id(one) != run_id(other)) == (one.resolved() != other.resolved()) == bool(differences(one, other))


def test_defaults_that_follow_from_other_fields():
    scratch = SMALLEST | {"model": {"name": "team/model", "fromScratch": True}}
    remora = SMALLEST | {"adapter": {"type": "mora"}, "relora": {"every": 50}}
    for values in (scratch, remora, SMALLEST | {"adapter": {"type": "adalora"}}):
        assert run_id(spec(values)) == run_id(spec(spec(values).resolved()))
    assert differences(spec(scratch), spec(scratch | {"adapter": {"type": "lora"}})) == ["adapter.type"]
    assert (spec(remora).value("adapter", "moraType"), spec(remora).value("relora", "warmupSteps")) == (1, 5)
