"""A number from a tensor is traced where its value cannot matter. Otherwise the module runs its own code."""

from functools import partial

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F

from tests.models.tiny import LM, MLP, WIDTH
from tests.support.harness import VOCAB, assert_computes_alike, assert_trains_alike, token_batches


def lengths_of(x):
    return (x[..., 0] > 0).sum(1)


class Reads(MLP):
    """Each method is a use of a number."""

    def __init__(self, way):
        super().__init__()
        self.way, self.seen = way, 0

    def forward(self, x):
        return super().forward(getattr(self, self.way)(x))

    def asserted(self, x):
        assert 0 <= lengths_of(x).max().item() <= x.size(1)
        return x

    def asserted_of_tensors(self, x):
        if not (lengths_of(x) - 1 < x.size(1)).all():
            raise ValueError("too long")
        return x

    def from_sizes(self, x):
        span = torch.tensor(x.size(1))
        return torch.cat([x, 2 * x], 1)[:, span - 1 : 2 * span - 1]

    def undecided(self, x):
        return x if lengths_of(x).max().item() < x.size(1) - 2 else -x

    def in_the_graph(self, x):
        longest = lengths_of(x).max().item()
        assert longest <= x.size(1)
        return x * longest

    def only_logged(self, x):
        print(lengths_of(x).max().item())
        return x

    def counted(self, x):
        self.seen += (x.sum() > -1e9).long().item()
        return x if self.seen < 100 else -x

    def split_by_hand(self, x):
        rows = x.flatten(0, 1)
        counts = F.one_hot(rows[:, :3].argmax(1), 3).sum(0)
        return torch.cat([part * number for number, part in enumerate(rows.split(counts.tolist()))]).view_as(x)


@pytest.mark.parametrize("way", ["asserted", "asserted_of_tensors", "from_sizes"])
def test_a_number_whose_value_cannot_matter_is_traced(way):
    program = assert_computes_alike(partial(LM, mlp=partial(Reads, way)))
    assert "call_original" not in program.source


@pytest.mark.parametrize("way", ["undecided", "in_the_graph", "only_logged", "counted", "split_by_hand"])
def test_any_other_runs_the_models_own_code(way):
    program = assert_computes_alike(partial(LM, 1, mlp=partial(Reads, way)))
    assert "call_original" in program.source


class Sorted(nn.Module):
    """Experts in a stack, each on its segment of the sorted tokens."""

    def __init__(self):
        super().__init__()
        self.router = nn.Linear(WIDTH, 4)
        self.up, self.down = nn.Parameter(torch.randn(4, 24, WIDTH) / 4), nn.Parameter(torch.randn(4, WIDTH, 24) / 4)

    def forward(self, x):
        tokens = x.flatten(0, 1)
        gates, chosen = self.router(tokens).softmax(-1).max(-1)
        order, counts = chosen.argsort(), F.one_hot(chosen, 4).sum(0).tolist()
        rows = self.each(F.gelu(self.each(tokens[order], self.up, counts)), self.down, counts)
        return (torch.zeros_like(tokens).index_add(0, order, rows) * gates[:, None]).view_as(x)

    def each(self, rows, stack, counts):
        return torch.cat([F.linear(part, stack[expert]) for expert, part in enumerate(rows.split(counts))])


def test_segments_by_a_list_of_counts_are_one_grouped_product():
    program = assert_trains_alike(partial(LM, mlp=Sorted), "tp2ep2")
    assert program.source.count("grouped_linear(") == 2
    assert "layers.1.mlp.up" in {layout.name for layout in program.manifest.parameters if layout.assignment}


def xlm():
    config = transformers.XLMConfig(
        vocab_size=VOCAB, emb_dim=16, n_layers=1, n_heads=2, dropout=0.0, attention_dropout=0.0
    )
    return transformers.XLMWithLMHeadModel(config)


def test_xlm_is_traced_through_its_assertion():
    assert "call_original" not in assert_computes_alike(xlm, token_batches(3, (9, 5))).source
