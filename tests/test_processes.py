"""Pipelines in other processes and threads."""

import pickle
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context

import numpy as np
import torch

from ddbias_llm import DDbiasPipeline
from tests import tiny
from tests.allowed_warnings import allowing
from tests.correction.test_evaluation import fitted

pytestmark = allowing("low mass", "suspect label")

CLEAN, NEW = (tiny.TEXTS[:12], tiny.LABELS[:12]), tiny.TEXTS[40:44]


def test_a_pickled_pipeline_predicts_the_same_in_a_new_process(model_folder, make_pipe):
    named = (DDbiasPipeline(model_folder, scale=(1, 5), dtype=dtype) for dtype in ("float32", "int8"))
    pipes = [pipe.fit(*CLEAN) for pipe in (make_pipe(), *named)]
    expected = [pipe.predict(NEW) for pipe in pipes]
    np.testing.assert_allclose([pickle.loads(pickle.dumps(pipe)).predict(NEW) for pipe in pipes], expected, atol=1e-4)
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        np.testing.assert_allclose([pool.submit(one.predict, NEW).result() for one in pipes], expected, atol=1e-4)


def test_a_function_as_embedder_is_pickled():
    pipe = fitted(20, 1)
    assert pickle.loads(pickle.dumps(pipe)).predict(["0 1 0"], scores=[3]) == pipe.predict(["0 1 0"], scores=[3])


def test_threads_may_load_at_once_and_share_a_pipeline(tmp_path):
    folder = tiny.save(tmp_path, tie_word_embeddings=True)

    def fit(dtype):
        return DDbiasPipeline(folder, scale=(1, 5), dtype=dtype).fit(*CLEAN)

    with ThreadPoolExecutor(4) as pool:
        first, _, third, _ = pool.map(fit, ["float32", "bfloat16"] * 2)
        np.testing.assert_allclose(list(pool.map(first.predict, [NEW] * 8)), [third.predict(NEW)] * 8, atol=1e-5)
    assert torch.get_default_dtype() == torch.float32
