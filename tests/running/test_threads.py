import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import batchloom as bl
from tests.support import assert_close


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_two_threads_on_one_model_in_train_mode_are_both_right(dtype):
    model, inputs = torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.Dropout()), torch.randn(24, 4)
    first_began, second_began, first_ended = (threading.Event() for _ in range(3))

    def run(step, model, **options):
        rows = [{"x": x} for x in inputs]
        return bl.evaluate(model, rows, step=step, keep="output", batch_size=4, check=False, **options).padded("output")

    def first_step(model, batch):
        if not first_began.is_set():
            first_began.set()
            second_began.wait(0.3)  # If the second can get in at all, it now has.
        return model(batch["x"])

    def second_step(model, batch):
        second_began.set()
        first_ended.wait(10)
        return model[0](batch["x"])

    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(run, first_step, model, dtype=dtype)
        first.add_done_callback(lambda _: first_ended.set())
        first_began.wait(10)
        second = pool.submit(run, second_step, torch.nn.Sequential(model))
    assert model[1].training
    assert_close(first.result(), model[0](inputs), 0.03 if dtype else 2e-5)
    assert_close(second.result(), model[0](inputs))
