"""The claims of docs/paper.md on the theory, each checked on its experiment with one seed and brief training.

The limits leave room for that. The nonlinear models have one layer, so the claims on their depth are not checked.
"""

from dataclasses import replace

import pytest

from synthetic.experiments import (
    contamination,
    debias,
    instruments,
    lemma1,
    nonlinear,
    prediction_bias,
    pretraining_bias,
)
from synthetic.lab import Lab
from synthetic.methods import BIASED, FIVE_PASSES, ONE_PASS, PIPELINES, RIDGE, SOLVED, TWO_PASSES, UNBALANCED
from synthetic.presets import PRESETS, NonlinearCase
from synthetic.training import MIN_CONTEXT_USE, LinearSchedule, NonlinearSchedule

BRIEF = replace(
    PRESETS["quick"],
    prompts=500,
    sizes=(60,),
    linear_cases=(("isotropic", 1.0), ("isotropic", 2.0)),
    linear=LinearSchedule(steps=450, batch=400, pool=4000),
    instruments=LinearSchedule(steps=400, batch=256, pool=2000),
    nonlinear_cases=(NonlinearCase(layers=1), NonlinearCase(layers=1, link="square")),
    contaminated=NonlinearCase(layers=1),
    nonlinear=NonlinearSchedule(steps=600, batch=64, width=32, rounds=1),
)


@pytest.fixture(scope="module")
def lab(tmp_path_factory, request):
    """The experiments share their trained models through its folder, also among the workers of one run."""
    folder = tmp_path_factory.getbasetemp()
    is_worker = hasattr(request.config, "workerinput")
    return Lab(BRIEF, (folder.parent if is_worker else folder) / "claims")


def test_constructed_weights_take_a_gradient_step_at_one_layer_only(lab):
    found = lemma1.summary(lemma1.run(lab))
    assert found.loc[(1, "gradient descent"), "largest prediction gap"] < 1e-10
    assert found.loc[(3, "gradient descent"), "prediction divergence"] > 1
    trained = found.loc[(1, "trained on noise-free labels")]  # It matches in direction, and takes a longer step.
    assert trained["cosine divergence"] < 0.05 and trained["L2 divergence"] > 0.3


def test_gradient_divergence_rises_with_r_but_is_neither_zero_without_it_nor_linear(lab):
    found = pretraining_bias.summary(pretraining_bias.run(lab))
    assert (found["rank correlation with r_j"] > 0.7).all()
    none, single, double = found.loc[(1, 1), [0.0, 1.0, 2.0]]
    assert 0.5 < none < single
    assert double - single > 2 * (single - none)


def test_the_bias_lies_along_r_saturates_as_in_least_squares_and_does_not_cancel(lab):
    records = prediction_bias.run(lab)
    assert (records.query("strength > 0")["cosine with r"].dropna() > 0.99).all()
    found = prediction_bias.summary(records).loc["isotropic"]
    bias, formula = found["3 layers"], found["omitted-variable formula"]
    assert bias[False, 0.0] < 0.04
    for strength in (1.0, 2.0):
        assert bias[False, strength] == pytest.approx(formula[False, strength], rel=0.06)
    assert bias[False, 2.0] < 1.05 * bias[False, 1.0]
    assert bias[True, 2.0] == pytest.approx(bias[False, 2.0], rel=0.06)


def test_two_passes_remove_the_bias_and_at_one_layer_need_balanced_signs(lab):
    records = debias.run(lab)
    error, bias = (records.pivot_table(measure, ["layers", "strength"], "method") for measure in ("error", "bias"))
    assert (bias[TWO_PASSES].abs() < 0.1 * bias[BIASED]).all()
    assert (error[TWO_PASSES] < 0.22 * error[BIASED]).all()
    assert (bias.loc[1, UNBALANCED] < -0.1 * bias.loc[1, BIASED]).all()
    # The second pass cuts the error at one layer, and adds next to nothing at three.
    gain = 1 - error[TWO_PASSES] / error[ONE_PASS]
    assert (gain[1] > 0.5).all() and (gain[3].abs() < 0.15).all()
    assert (error[FIVE_PASSES] < 1.25 * error[RIDGE]).all()
    # The solver removes most of the error and of the bias, and stays behind ridge under the true prior.
    for case in [(1, 1.0), (3, 1.0)]:
        assert error.loc[case, RIDGE] < error.loc[case, SOLVED] < 0.3 * error.loc[case, BIASED]
        assert abs(bias.loc[case, SOLVED]) < 0.4 * bias.loc[case, BIASED]
        # So does a user's pipeline, with either second pass.
        for method in PIPELINES:
            assert error.loc[case, method] < 0.25 * error.loc[case, BIASED]
            assert abs(bias.loc[case, method]) < 0.25 * bias.loc[case, BIASED]


def test_the_bias_grows_with_contamination_and_stays_under_its_bound(lab):
    found = contamination.summary(contamination.run(lab))
    assert (found["bias"] < found["bound"]).all()
    bias = found["bias"].unstack(["kind", "amount"])
    assert len(bias) == 3
    for kind, amounts in contamination.AMOUNTS.items():
        for amount in amounts:
            assert list(bias[kind, amount]) == pytest.approx([0.33 * amount] * 3, abs=0.04)


def test_a_nonlinear_model_is_biased_and_mended_and_the_square_link_causes_no_bias(lab):
    found = nonlinear.summary(nonlinear.run(lab)).droplevel(["family", "layers", "activation", "strength"])
    error, bias = found["error"].loc["linear"], found["bias"]
    assert (found["context use"] > MIN_CONTEXT_USE).all()
    assert bias.loc["linear", BIASED] > 0.25
    assert abs(bias.loc["linear", TWO_PASSES]) < 0.05
    assert error[TWO_PASSES] < 0.85 * error[ONE_PASS] < 0.85 * error[BIASED]
    assert abs(bias.loc["square", BIASED]) < 0.1


def test_clean_examples_beat_instruments_unless_they_are_contaminated(lab):
    records = instruments.run(lab)
    found = instruments.summary(records).xs(3, axis=1, level="layers")
    error = found.loc["valid instruments", "error"]
    assert error[TWO_PASSES] < error["IV transformer"] < error["two-stage least squares"]
    assert error[TWO_PASSES] == pytest.approx(error[RIDGE], rel=0.1)
    contaminated = found.loc["contaminated examples"]  # Instruments then win in bias only.
    assert abs(contaminated.loc["IV transformer", "bias"]) < 0.05 < contaminated.loc[TWO_PASSES, "bias"]
    assert contaminated.loc[TWO_PASSES, "error"] < 1.1 * contaminated.loc["IV transformer", "error"]
    invalid = records.query("regime == 'invalid instruments' and method == 'IV transformer'")
    assert invalid.sort_values("examples")["median error"].is_monotonic_decreasing
