"""Random small models under random schedules and plans: each trains like the original, or is refused."""

from collections import Counter
from functools import partial

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import dscc
from tests.models.tiny import LM, WIDTH, Attention, distances
from tests.support.harness import assert_trains_alike, token_batches

EXAMPLES = 25
ACTIVATIONS = {
    "gelu": F.gelu,
    "sine": torch.sin,
    "softmax": partial(F.softmax, dim=-1),
    "sorted": lambda x: x.sort()[0],
}


class Mixer(Attention):
    def __init__(self, groups, repeats, norm, window):
        super().__init__(groups * repeats, groups)
        self.norm_size, self.window = {"none": 0, "head": 4, "all": 4 * groups * repeats}[norm], window
        self.gain = nn.Parameter(torch.ones(self.norm_size or 1))

    def project(self, x):
        q, k, v = super().project(x)
        if self.norm_size:
            parts = q.unflatten(-1, (-1, self.norm_size))
            q = (parts * (parts.square().mean(-1, keepdim=True) + 0.1).rsqrt() * self.gain).flatten(-2)
        return q, k, v

    def masked(self, scores):
        return super().masked(scores).masked_fill(distances(scores) >= self.window, -1e9)


class Feed(nn.Module):
    def __init__(self, hidden, activation, gate, bias):
        super().__init__()
        self.activation, self.gate = activation, gate
        self.up, self.down = nn.Linear(WIDTH, hidden * (1 + (gate != "none")), bias), nn.Linear(hidden, WIDTH, bias)

    def forward(self, x):
        x = self.up(x)
        gate, x = {"none": (None, x), "halves": x.chunk(2, -1)[:2], "alternating": (x[..., ::2], x[..., 1::2])}[
            self.gate
        ]
        x = ACTIVATIONS[self.activation](x)
        return self.down(x if gate is None else x * gate)


mixers = st.builds(
    partial,
    st.just(Mixer),
    st.integers(1, 3),
    st.integers(1, 3),
    st.sampled_from(["none", "head", "all"]),
    st.sampled_from([3, 99]),
)
feeds = st.builds(
    partial,
    st.just(Feed),
    st.integers(5, 20),
    st.sampled_from([*ACTIVATIONS]),
    st.sampled_from(["none", "halves", "alternating"]),
    st.booleans(),
)
models = st.builds(partial, st.just(LM), depth=st.integers(2, 3), tied=st.booleans(), mixer=mixers, feed=feeds)
steps = st.one_of(
    st.tuples(
        st.sampled_from(["shard_col", "shard_row"]), st.sampled_from(["q", "k", "v", "out", "up", "down", "head"])
    ),
    st.tuples(st.just("shard_vocab"), st.sampled_from(["embed", "head"])),
    st.tuples(st.sampled_from(["checkpoint", "replace_attention"]), st.sampled_from(["layers.*", "layers.0", "mixer"])),
    st.tuples(st.just("cut_pipeline"), st.sampled_from(["embed", "layers.0", "layers.0.mixer", "layers.1.feed.up"])),
)
plans = st.sampled_from(["tp2", "tp3", "tp4", "pp2", "tp2pp2", "tp2dp2zero2", "pp2dp2zero1"])


@pytest.mark.slow
def test_random_models_schedules_and_plans():
    outcomes = Counter()

    @settings(
        max_examples=EXAMPLES,
        derandomize=True,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=[*HealthCheck],
    )
    @given(models, st.lists(steps, max_size=4), plans, st.sampled_from([True, True, False]))
    def check(build, recorded, plan, derive):
        def schedule(sch):
            for method, path in recorded:
                getattr(sch, method)(path)

        try:
            assert_trains_alike(build, plan, token_batches(lengths=(9, 5)), schedule=schedule, derive=derive)
        except dscc.DsccError as refusal:
            assert not isinstance(refusal.__cause__, dscc.RunError), "it was refused only after launch"
            outcomes["refused"] += 1
        else:
            outcomes["same"] += 1

    check()
    assert outcomes["same"] >= 0.8 * outcomes.total(), outcomes
