"""Every stored fit opens whole, predicts as it did, and survives being saved again. No fixture is ever regenerated."""

import threading
from contextlib import chdir
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from tokenizers import processors
from transformers import AutoTokenizer

from ddbias_llm import DDbiasClassifier, DDbiasPipeline, InputError, ServedModel
from ddbias_llm.scorers.local.cpu import tunable
from ddbias_llm.scorers.prompts import PromptSettings
from tests import format_1, judged, tiny
from tests.allowed_warnings import allowing
from tests.classified import CLASSES, count_words
from tests.format_1 import count_letters
from tests.scorers.served.host import Host

pytestmark = [
    allowing("low mass", "few examples", "narrow labels", "far text", "long text", "unread"),
    pytest.mark.filterwarnings("ignore:.* holds the clean texts"),
]

FIXTURES = Path(__file__).parents[1] / "fixtures"
MODEL = format_1.FOLDER / "model"
EXACT, ON_A_NETWORK = 1e-6, 1e-4  # A network's rounding differs between CPUs.


@pytest.fixture
def as_stored_and_saved_again(tmp_path, retune):
    """Load a fixture under other defaults than it was made with, then save it and load that."""

    def load(name, kind=DDbiasPipeline, **sources):
        retune()
        with chdir((FIXTURES / name).parent):  # The fits name their model and encoder by a relative path.
            stored = kind.load(FIXTURES / name, **sources)
            stored.save(tmp_path)
        again = kind.load(tmp_path, **sources)
        assert (again.weights_, again.evaluate().to_dict()) == (stored.weights_, stored.evaluate().to_dict())
        return stored, again

    return load


def check(details, name, tolerance):
    expected = pd.read_csv(FIXTURES / f"{name}.csv").drop(columns=["text", "score"], errors="ignore")
    pd.testing.assert_frame_equal(details, expected, rtol=0, atol=tolerance, check_dtype=False)


def check_format_1(pipe, name, tolerance):
    rows = pd.read_csv(format_1.FOLDER / f"{name}.csv")
    details = pipe.predict_details(rows["text"], 0.8, scores=rows.get("score"), flag_far=True)
    check(details, f"format-1/{name}", tolerance)


@pytest.mark.parametrize("name", ["scores", "proxy", "median", "narrow", "many"])
def test_format_1_with_given_scores(name, as_stored_and_saved_again):
    for pipe in as_stored_and_saved_again(f"format-1/{name}", embedder=count_letters):
        check_format_1(pipe, name, EXACT)


@pytest.mark.parametrize("name", ["embedder", "scores-and-model", "confounded", "context"])
def test_format_1_with_a_network(name, as_stored_and_saved_again):
    for pipe in as_stored_and_saved_again(f"format-1/{name}"):
        check_format_1(pipe, name, ON_A_NETWORK)


@pytest.mark.parametrize("name", ["solve", "prompt"])
def test_format_1_with_one_second_pass(name, as_stored_and_saved_again):
    texts = pd.read_csv(format_1.FOLDER / f"{name}.csv")["text"]
    for pipe in as_stored_and_saved_again(f"format-1/{name}", model=MODEL):
        check(pipe.predict_details(texts), f"format-1/{name}", 1e-3)


def test_format_1_with_a_server(as_stored_and_saved_again):
    with format_1.host() as url:
        for pipe in as_stored_and_saved_again("format-1/served", model=ServedModel(url)):
            check_format_1(pipe, "served", EXACT)


def test_a_served_fit_whose_server_runs_another_model_is_refused():
    with Host() as other, pytest.raises(InputError, match="fitted with another model"):
        threading.Thread(target=other.serve_forever, args=[0.005], daemon=True).start()
        other.writes = lambda _: "5"
        try:
            DDbiasPipeline.load(format_1.FOLDER / "served", model=ServedModel(other.url))
        finally:
            other.shutdown()


def test_a_fit_of_the_first_release_that_a_later_one_saved_again(as_stored_and_saved_again):
    for pipe in as_stored_and_saved_again("format-3/median-saved-again", embedder=count_letters):
        check_format_1(pipe, "median", EXACT)


def test_format_1_keeps_the_weight_of_no_correction():
    weights = DDbiasPipeline.load(format_1.FOLDER / "proxy", embedder=count_letters).weights_
    assert weights == pytest.approx({"none": 0.85, "solve": 0.15, "prompt": 0}, abs=0.005)


@pytest.mark.parametrize(
    ("name", "tolerance"), [("columns", EXACT), ("yes-or-no", EXACT), ("model", ON_A_NETWORK), ("states", ON_A_NETWORK)]
)
def test_format_2(name, tolerance, as_stored_and_saved_again):
    new = pd.read_csv(FIXTURES / "format-2/new.csv", dtype={"system": str})
    columns = {"scores": new[["judge", "second"]], "context": new["question"], "covariates": new[["system", "price"]]}
    for pipe in as_stored_and_saved_again(f"format-2/{name}", embedder=count_letters if name == "yes-or-no" else None):
        details = pipe.predict_details(new["text"], 0.8, **columns, flag_far=True, explain=True)
        check(details, f"format-2/{name}", tolerance)


@pytest.mark.parametrize(
    ("name", "tolerance"), [("choices", ON_A_NETWORK), ("swap", ON_A_NETWORK), ("swap-scores", EXACT)]
)
def test_format_2_with_choices_and_pairs(name, tolerance, as_stored_and_saved_again):
    new = pd.read_csv(FIXTURES / "answers/new.csv")
    scores = new["reply"] if name == "swap-scores" else None
    for pipe in as_stored_and_saved_again(f"answers/{name}"):
        check(pipe.predict_details(new, 0.5, scores=scores, flag_far=True, explain=True), f"answers/{name}", tolerance)


@pytest.mark.parametrize("name", ["format-3/stand-ins", "format-3/yes-or-no", "format-3/fair", "format-2/stand-ins"])
def test_fits_in_which_a_second_judge_stands_in(name, as_stored_and_saved_again):
    """That judge is on another scale, which format 3 converts and format 2 does not."""
    new = pd.read_csv(FIXTURES / "format-3/new.csv")
    for pipe in as_stored_and_saved_again(name):
        with pytest.warns(UserWarning, match="first judge has no score"):
            details = pipe.predict_details(
                new["text"], 0.8, scores=new[["judge", "second"]], flag_far=True, explain=True
            )
        check(details, name, EXACT)


@allowing("stand-in")
@pytest.mark.parametrize(
    ("name", "tolerance"),
    [("columns", EXACT), ("pairs", EXACT), ("confounded", ON_A_NETWORK), ("prompt", ON_A_NETWORK)],
)
def test_format_4(name, tolerance, as_stored_and_saved_again):
    new = pd.read_csv(FIXTURES / "format-4/new.csv")
    texts = new[["text", "question"]] if name == "pairs" else new["text"]
    columns = {"columns": judged.every_column(new), "pairs": {"scores": new["second"] / 6}}.get(name, {})
    for pipe in as_stored_and_saved_again(f"format-4/{name}"):
        check(pipe.predict_details(texts, 0.8, **columns, flag_far=True, explain=True), f"format-4/{name}", tolerance)


@pytest.mark.filterwarnings("ignore:.* off the scale")
def test_an_earlier_fit_keeps_a_score_just_above_a_scale_that_may_have_been_guessed(as_stored_and_saved_again):
    for pipe in as_stored_and_saved_again("format-1/median", embedder=count_letters):
        assert np.isnan(pipe.predict(tiny.TEXTS[:3], scores=[1, 6, 0])).tolist() == [False, False, True]


def test_an_earlier_fit_on_a_scale_to_100_guesses_unlikely_digits_as_it_did(as_stored_and_saved_again):
    texts = pd.read_csv(FIXTURES / "format-3/hundred.csv")["text"]
    for pipe in as_stored_and_saved_again("format-3/hundred"):
        check(pipe.predict_details(texts), "format-3/hundred", 100 * ON_A_NETWORK)


@pytest.mark.skipif(not tunable(tiny.model()), reason="needs an x86 CPU")
def test_format_4_in_mixed_precision(as_stored_and_saved_again):
    """Another CPU rounds other products, which moves a prediction as far as float32 does."""
    texts = pd.read_csv(FIXTURES / "format-4/mixed.csv")["text"]
    for pipe in as_stored_and_saved_again("format-4/mixed", device="cpu"):
        assert pipe.dtype_ == "mixed"
        check(pipe.predict_details(texts), "format-4/mixed", 2)


def chat_tokenizer(adds_bos):
    result = AutoTokenizer.from_pretrained(MODEL)
    if adds_bos:
        bos = [("<s>", result.bos_token_id)]
        result.backend_tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=bos)
    result.chat_template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant: "
    return result


def test_an_earlier_fit_keeps_its_bos_before_a_chat(as_stored_and_saved_again):
    for pipe in as_stored_and_saved_again("format-3/added-bos", model=MODEL, tokenizer=chat_tokenizer(adds_bos=True)):
        np.testing.assert_allclose(pipe.predict(["Lovely soup.", "Cold fries."]), [2.979898, 3.025110], atol=1e-4)


def test_fitting_again_drops_that_bos():
    earlier = DDbiasPipeline.load(FIXTURES / "format-3/added-bos", model=MODEL, tokenizer=chat_tokenizer(True))
    options = {"instruction": "Rate.", "scale": (1, 5), "second_pass": "solve"}
    without = DDbiasPipeline(MODEL, tokenizer=chat_tokenizer(False), **options)
    again, right = (pipe.fit(tiny.TEXTS[:8], tiny.LABELS[:8]).predict(tiny.TEXTS[8:10]) for pipe in (earlier, without))
    assert again == pytest.approx(right, abs=1e-4)


def logit_of_length(texts):
    return np.array([len(text) / 10 - 8 for text in texts])


def test_format_4_with_weights_and_ratios(as_stored_and_saved_again):
    for pipe in as_stored_and_saved_again("format-4/prices"):
        check(
            pipe.predict_details(tiny.DEMO["text"][60:].tolist(), scores=np.geomspace(5, 900, 12)),
            "format-4/prices",
            EXACT,
        )


def test_format_4_with_a_line_to_the_labels(as_stored_and_saved_again):
    for pipe in as_stored_and_saved_again("format-4/line", model=logit_of_length):
        check(pipe.predict_details(tiny.DEMO["text"][60:].tolist()), "format-4/line", EXACT)


@pytest.mark.parametrize(
    ("name", "sources", "columns", "tolerance"),
    [
        ("answers", {"embedder": count_words}, {"scores": ["judge", "second"], "covariates": ["plan"]}, EXACT),
        ("probabilities", {}, {"scores": CLASSES}, EXACT),
        ("prompt", {"model": MODEL}, {}, ON_A_NETWORK),
    ],
)
def test_format_5_with_classes(as_stored_and_saved_again, name, sources, columns, tolerance):
    new = pd.read_csv(FIXTURES / "format-5/new.csv")
    for classifier in as_stored_and_saved_again(f"format-5/{name}", DDbiasClassifier, **sources):
        given = {argument: new[names] for argument, names in columns.items()}
        table = classifier.run(new["text"], 0.8, explain=True, **given).table
        check(table.assign(candidates=table["candidates"].map(" ".join)), f"format-5/{name}", tolerance)


def test_a_folder_that_was_tuned_on_whole_prompts_keeps_its_settings():
    settings = PromptSettings.recorded(FIXTURES / "prompt-3")
    assert settings.takes_whole_prompts and tuple(settings.scale) == (0, 10)
