import numpy as np
import pytest
import torch

from ddbias_llm.errors import InputError
from ddbias_llm.finetune.curriculum import UNSCORED_EXAMPLES, Curriculum
from ddbias_llm.finetune.data import training_set
from ddbias_llm.finetune.episodes import EXAMPLES, Episodes
from ddbias_llm.finetune.objective import Objective, reading_loss
from ddbias_llm.finetune.options import TrainingOptions
from ddbias_llm.lm.loading import load_model
from ddbias_llm.lm.settings import PromptSettings
from tests import tiny

WORDS = ["pasta", "wine", "music", "waiter"]


def episodes(barred=None):
    rng = np.random.default_rng(0)
    has = rng.random((400, len(WORDS))) < 0.3
    rows = [
        (" ".join(word if there else "." * len(word) for word, there in zip(WORDS, row, strict=True)),) for row in has
    ]
    trait = None if barred is None else has[:, WORDS.index(barred)]
    return Episodes(rows, np.ones(400), lambda words: rng.normal(size=(len(words), 3)), trait), has


def test_an_episodes_residuals_follow_one_rule_in_either_direction():
    source, _ = episodes()
    signs = set()
    for seed in range(30):
        rows, residuals = source.draw(np.random.default_rng(seed))
        sides = [side for side in (np.isin(rows, rule) for rule in source.rules) if 0 < side.sum() < EXAMPLES]
        fit = max((np.corrcoef(side, residuals)[0, 1] for side in sides), key=abs)
        assert len(set(rows)) == EXAMPLES and abs(fit) > 0.7
        signs.add(np.sign(fit))
    assert signs == {-1, 1}


def test_no_rule_is_about_the_barred_trait():
    def closest(source, has):
        return max(np.corrcoef(np.isin(np.arange(400), rule), has[:, -1])[0, 1] for rule in source.rules)

    assert closest(*episodes()) > 0.99 and closest(*episodes("waiter")) < 0.2


def test_too_few_rows_are_named():
    with pytest.raises(InputError, match="at least 32 training rows"):
        Episodes([("1",), ("2",)], np.array([1.0, 2.0]), lambda words: np.ones((len(words), 2)))


def curriculum(processes=1, **options):
    local = load_model(tiny.model(), tokenizer=tiny.tokenizer())
    rows, prompt = training_set(tiny.DEMO[["text"]], tiny.DEMO["label"]), PromptSettings(tiny.TEMPLATE, scale=(1, 5))
    return local, Curriculum(local, rows, prompt.resolve(), TrainingOptions(**options), processes)


def test_one_pass_scores_each_example_as_a_query_behind_the_earlier_ones():
    local, plan = curriculum(episodes=9)
    ((_, episode),) = plan.lessons(0, 0)
    assert len(episode.requests) == EXAMPLES - UNSCORED_EXAMPLES
    readings = [episode.trie.read(next(local.run([one], episode.trie)).log_probabilities) for one in episode.requests]
    apart = [reading_loss(one, y[None], episode.trie.scale) for one, y in zip(readings, episode.targets, strict=True)]
    passes = []
    local.model.lm_head.register_forward_hook(lambda *_: passes.append(1))
    assert Objective(local)([episode]).item() == pytest.approx(torch.cat(apart).mean().item(), rel=1e-4)
    assert len(passes) == 1


def test_episodes_are_the_same_however_a_step_is_shared_out():
    def shown(processes, **options):
        plan = curriculum(processes, episodes=20, **options)[1]
        batches = [
            batch for step in range(plan.steps) for rank in range(processes) for batch in plan.lessons(step, rank)
        ]
        share = processes * options.get("gradient_accumulation", 1)
        return sorted((one.requests, round(one.weight / share, 6)) for batch in batches for one in batch[1:])

    assert len(shown(1)) == 20 and shown(1) == shown(2, batch_size=2, gradient_accumulation=2)
