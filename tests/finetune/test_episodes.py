import numpy as np
import pytest
import torch

from ddbias_llm.errors import InputError
from ddbias_llm.finetune import episodes
from ddbias_llm.finetune.curriculum import Curriculum
from ddbias_llm.finetune.data import training_set
from ddbias_llm.finetune.episodes import EXAMPLES, Episodes
from ddbias_llm.finetune.objective import Objective, reading_loss
from ddbias_llm.finetune.options import TrainingOptions
from ddbias_llm.lm.loading import load_model
from ddbias_llm.lm.settings import PromptSettings
from tests import tiny

DISH, WAITER = np.divmod(np.random.default_rng(0).permutation(800) % 20, 2)
ROWS = [(f"dish{dish} {'waiter' if waiter else 'nobody'}",) for dish, waiter in zip(DISH, WAITER, strict=True)]


def shared_within_families(source, trait):
    """How often two examples with like residuals have the same trait."""
    same = []
    for seed in range(40):
        rows, residuals, _ = source.draw(np.random.default_rng(seed))
        assert len(set(rows)) == EXAMPLES and np.ptp(residuals) > 0.8
        alike = np.triu(np.abs(residuals[:, None] - residuals) < 0.1, 1)
        same += list((trait[rows][:, None] == trait[rows])[alike])
    return np.mean(same)


def test_texts_that_are_worded_alike_share_a_residual_but_not_by_the_barred_trait(monkeypatch):
    monkeypatch.setattr(episodes, "REACHES", (2,))
    free, barred = Episodes(ROWS), Episodes(ROWS, WAITER == 1)
    assert shared_within_families(free, WAITER) > 0.8
    assert shared_within_families(barred, WAITER) < 0.6
    assert shared_within_families(barred, DISH) > 0.9


def test_only_the_first_of_each_family_is_unknowable(monkeypatch):
    monkeypatch.setattr(episodes, "NOISE", 0)
    _, residuals, knowable = Episodes(ROWS).draw(np.random.default_rng(0))
    assert sorted(np.unique(residuals, return_index=True)[1]) == list(np.flatnonzero(~knowable))


def test_too_few_rows_are_named():
    with pytest.raises(InputError, match="at least 32 training rows"):
        Episodes(ROWS[:31])


def curriculum(processes=1, **options):
    local = load_model(tiny.model(), tokenizer=tiny.tokenizer())
    rows, prompt = training_set(tiny.DEMO[["text"]], tiny.DEMO["label"]), PromptSettings(tiny.TEMPLATE, scale=(1, 5))
    return local, Curriculum(local, rows, prompt.resolve(), TrainingOptions(**options), processes)


def test_one_pass_scores_each_example_as_a_query_behind_the_earlier_ones():
    local, plan = curriculum(episodes=9)
    ((_, episode),) = plan.lessons(0, 0)
    assert EXAMPLES - len(episode.requests) in episodes.FAMILIES
    readings = [episode.trie.read(next(local.run([one], episode.trie)).log_probabilities) for one in episode.requests]
    apart = [reading_loss(one, y[None], episode.trie.scale) for one, y in zip(readings, episode.targets, strict=True)]
    passes = []
    local.model.lm_head.register_forward_hook(lambda *_: passes.append(1))
    assert Objective(local)([episode]).item() == pytest.approx(torch.cat(apart).mean().item(), rel=1e-4)
    assert len(passes) == 1


def test_episodes_are_the_same_however_a_step_is_shared_out():
    def shown(processes, **options):
        plan = curriculum(processes, episodes=11, **options)[1]
        batches = [
            batch for step in range(plan.steps) for rank in range(processes) for batch in plan.lessons(step, rank)
        ]
        share = processes * options.get("gradient_accumulation", 1)
        return sorted((one.requests, round(one.weight / share, 6)) for batch in batches for one in batch[1:])

    alone = shown(1)
    assert len(alone) == 11 and alone == shown(2, batch_size=2, gradient_accumulation=2)
