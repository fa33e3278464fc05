"""What dscc says of a model that it cannot trace is true of that model, and its advice works."""

from functools import partial

import pytest
import torch

import dscc
from tests.models.tiny import LM, MLP
from tests.support.harness import assert_computes_alike, compiled

pytestmark = pytest.mark.quick


def needs_memory(x):
    """It runs in PyTorch, and on no tensor without values."""
    if type(x) is not torch.Tensor:
        raise TypeError("only plain tensors")
    return x


class Picky(MLP):
    def forward(self, x):
        return super().forward(needs_memory(x))


class Broken(MLP):
    def forward(self, x):
        return x @ x


class Counts(LM):
    def __init__(self):
        super().__init__(1)
        self.register_buffer("steps", torch.zeros((), dtype=torch.long))

    def body(self, x):
        self.steps += 1
        return x if self.steps > 10 else x / 2


class Branches(LM):
    def body(self, x):
        return x if x.sum() > 0 else -x


def refusal(model, **options):
    with pytest.raises(dscc.DsccError) as caught:
        compiled(model, "tp1", **options)
    return str(caught.value)


def test_code_that_fails_only_in_a_trace_is_not_blamed_and_runs_in_a_submodule():
    message = refusal(LM, loss=lambda output, batch: needs_memory(output))
    assert message.startswith("cannot trace LM") and "the limit is dscc's" in message and "submodule" in message
    assert "call_original" in assert_computes_alike(partial(LM, 1, mlp=Picky)).source


def test_code_that_fails_on_real_tensors_is():
    message = refusal(partial(LM, 1, mlp=Broken))
    assert message.startswith("layers.0.mlp raised RuntimeError") and "in plain PyTorch too" in message


def test_torch_where_is_advised_for_a_branch_on_the_batch_and_not_for_a_counter():
    assert "torch.where" in refusal(Branches)
    message = refusal(Counts)
    assert "torch.where" not in message and "submodule" in message


@pytest.mark.parametrize("line", ["open('no such corpus.txt')", "raise SystemExit(1)"])
def test_a_script_that_fails_at_import_is_told_of_the_builder(tmp_path, line):
    script = tmp_path / "script.py"
    script.write_text(f"from torch import nn\n{line}\nmodel = nn.Linear(2, 2)\n")
    message = refusal(script)
    assert "script.py:2" in message and "build_model()" in message
