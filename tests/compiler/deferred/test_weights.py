"""Weights that a rank reads or initialises part by part are those of a plain build, bit for bit."""

import copy
import json
import logging
import shutil
from functools import partial

import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

import dscc
from dscc.compiler.deferred import slicing, tensors
from dscc.compiler.loading.source import open_model
from dscc.compiler.loading.weights import read_weights, weights_of
from dscc.models.opening import open_source
from dscc.runtime.rank.weights import Lazy
from dscc.runtime.spec.errors import DsccError
from dscc.runtime.tensors.parts import select
from dscc.schedules.replacing import with_replacements
from tests.support.harness import compiled, run_program, sgd_config
from tests.support.paths import FIXTURES, MODELS

SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 4}
DECODER = SIZES | {"vocab_size": 23, "num_key_value_heads": 4, "bos_token_id": 1, "eos_token_id": 2}
MOE = DECODER | {"num_experts_per_tok": 2}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 4}
ROUTED = {"n_routed_experts": 12, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1, "moe_intermediate_size": 8}
FAMILIES = {
    "LlamaForCausalLM": DECODER | {"tie_word_embeddings": True},
    "GPT2LMHeadModel": {"n_embd": 16, "n_layer": 2, "n_head": 4, "vocab_size": 23, "n_positions": 32},
    "BertForMaskedLM": SIZES | {"vocab_size": 23},
    "T5ForConditionalGeneration": {"d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 2, "vocab_size": 23},
    "MixtralForCausalLM": MOE | {"num_local_experts": 4},
    "Qwen3MoeForCausalLM": MOE | {"num_experts": 12, "moe_intermediate_size": 8},
    "GptOssForCausalLM": MOE | {"num_local_experts": 4, "head_dim": 4},
    "DeepseekV3ForCausalLM": MOE | LATENT | ROUTED,
    "ViTForImageClassification": SIZES | {"image_size": 8, "patch_size": 4},
}


@pytest.fixture(autouse=True)
def tiny_tensors_are_deferred(monkeypatch):
    monkeypatch.setattr(tensors, "SMALL", 32)


@pytest.fixture
def notes(monkeypatch):
    found = []
    monkeypatch.setattr(logging.getLogger("dscc.weights"), "warning", lambda text, *args: found.append(text % args))
    return found


def built(name="LlamaForCausalLM", **fields):
    cls = getattr(transformers, name)
    return cls(cls.config_class(**FAMILIES.get(name, DECODER) | fields))


def selections(shape):
    yield {}
    for dim, size in enumerate(shape):
        yield {dim: ((0, 1), (size // 2 + 1, size)) if size > 2 else ((size - 1, size),)}
    if len(shape) > 1:
        yield {0: ((shape[0] // 2, shape[0]),), len(shape) - 1: ((0, (shape[-1] + 1) // 2),)}


def assert_handles_of(weights, model):
    """Every large parameter is lazy, and each part of it is the model's. Ties and buffers are the model's too."""
    first = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        handle = weights[name]
        assert handle is first.setdefault(parameter, handle), name
        assert isinstance(handle, Lazy) or parameter.numel() < tensors.SMALL, name
        assert handle.dtype == parameter.dtype, name
        for selection in selections(parameter.shape):
            got = handle.read(selection) if isinstance(handle, Lazy) else select(handle, selection)
            assert torch.equal(got, select(parameter, selection)), (name, selection)
    for name, buffer in model.named_buffers():
        assert type(weights[name]) is torch.Tensor and torch.equal(weights[name], buffer), name


def assert_defers(source, seed=3):
    state = torch.get_rng_state()
    assert_handles_of(weights_of(source.materialize, seed), source.materialize(seed))
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_checkpoint_is_read_in_parts_as_from_pretrained_reads_it(name, tmp_path, monkeypatch):
    model = built(name)
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    model.bfloat16().save_pretrained(tmp_path, max_shard_size="8KB")
    assert (tmp_path / "model.safetensors.index.json").is_file()
    want = type(model).from_pretrained(tmp_path, dtype=torch.float32)

    read, call = [], slicing.Stored.__call__
    monkeypatch.setattr(slicing.Stored, "__call__", lambda *args: read.append(call(*args)) or read[-1])
    weights = read_weights(tmp_path, 0)
    assert not read
    for handle in filter(lambda x: isinstance(x, Lazy), weights.values()):
        for selection in selections(handle.shape):
            read.clear()
            assert handle.read(selection).numel() == sum(x.numel() for x in read)
    assert_handles_of(weights, want)


@pytest.mark.parametrize("name", FAMILIES)
def test_an_initialiser_is_replayed_for_each_parameter(name):
    assert_defers(open_model(partial(built, name)))


@pytest.mark.parametrize("file", ["fused_gpt.py", "loop_moe.py", "torch_encoder.py", "training_script.py"])
def test_model_files_are_deferred(file):
    assert_defers(open_model(MODELS / file))


def test_a_head_that_the_checkpoint_lacks_is_initialised_under_the_seed(tmp_path):
    built("LlamaModel").save_pretrained(tmp_path)
    source = open_model(tmp_path, {"architectures": ["LlamaForCausalLM"]})
    assert_defers(source)
    one, other = (weights_of(source.materialize, seed) for seed in (1, 2))
    assert not torch.equal(one["lm_head.weight"], other["lm_head.weight"])
    assert torch.equal(one["model.embed_tokens.weight"], other["model.embed_tokens.weight"])


@pytest.mark.parametrize("rest", ["", "model.bfloat16()", "model.resize_token_embeddings(30)"])
def test_a_model_file_that_calls_from_pretrained_is_deferred(rest, tmp_path):
    built().save_pretrained(tmp_path / "base")
    (tmp_path / "model.py").write_text(f"""
import transformers
def build_model():
    model = transformers.AutoModelForCausalLM.from_pretrained({str(tmp_path / "base")!r})
    {rest}
    return model
""")
    source = open_model(tmp_path / "model.py")
    assert all(x.is_meta or x.numel() < tensors.SMALL for x in source.module.parameters())
    assert source.module.lm_head.weight is source.module.model.embed_tokens.weight
    assert_defers(source)


def test_a_constructor_that_calls_load_file_is_deferred(tmp_path):
    save_file(nn.Linear(8, 8).state_dict(), tmp_path / "w.safetensors")

    def build():
        model = nn.Linear(8, 8)
        model.load_state_dict(load_file(tmp_path / "w.safetensors"))
        return model

    weights = weights_of(open_model(build).materialize, 0)
    assert_handles_of(weights, build())
    (tmp_path / "w.safetensors").unlink()
    with pytest.raises(DsccError, match=r"cannot read the weights in .*w\.safetensors"):
        weights["weight"].read({})


class Odd(nn.Module):
    """What constructors do besides calling an initialiser on each parameter."""

    def __init__(self):
        super().__init__()
        own, scale = torch.Generator().manual_seed(5), torch.rand(8)
        self.legacy = nn.Parameter(torch.Tensor(8, 8).uniform_())
        self.scaled = nn.Parameter(torch.randn(8, 8, generator=own) * scale)
        scale.zero_()
        self.truncated = nn.init.trunc_normal_(nn.Parameter(torch.empty(8, 8)), a=-0.5, b=0.5)
        self.wide = nn.init.orthogonal_(nn.Parameter(torch.empty(6, 12)))
        self.eye = nn.init.eye_(nn.Parameter(torch.empty(8, 8)))
        self.sparse = nn.init.sparse_(nn.Parameter(torch.empty(8, 8)), 0.5)
        self.table = nn.Embedding(8, 8, padding_idx=2)
        self.turned = nn.Parameter(torch.empty(12, 6).t().normal_())
        self.early = copy.deepcopy(self.table)
        self.table.weight.data = self.table.weight.data / self.table.weight.std().item()
        self.table.weight.data[:, ::2].normal_()
        self.doubled = nn.Parameter(torch.cat([self.table.weight.data, torch.tensor([[1.0] * 8])]).double())
        self.overlap = nn.Parameter(self.doubled.data.flatten()[4:68].view(8, 8))
        self.doubled.data.mul_(2)
        self.normed = nn.utils.parametrizations.weight_norm(nn.Linear(8, 8))
        self.rnn, self.conv = nn.LSTM(8, 8), nn.Conv2d(4, 4, 3).to(memory_format=torch.channels_last)
        self.register_buffer("mask", torch.ones(8, 8).tril())
        self.register_buffer("noise", torch.randn_like(self.mask)[torch.randperm(64).view(8, 8) > 9])
        self.last = nn.Linear(8, 8).half()


@pytest.mark.filterwarnings("ignore:the model reads its weights")
def test_unusual_constructors_are_deferred(notes):
    assert_defers(open_model(Odd))
    assert not notes


@pytest.mark.filterwarnings("ignore:the model reads its weights")
def test_a_constructor_that_needs_the_memory_builds_the_whole_model_with_a_note(notes):
    def build():
        model = nn.Linear(8, 8)
        model.weight.detach().numpy()[0] = 7
        return model

    source = open_model(build)
    weight = weights_of(source.materialize, 1)["weight"]
    assert not isinstance(weight, Lazy) and weight[0, 0] == 7 and torch.equal(weight, source.materialize(1).weight)
    (note,) = notes
    assert "builds the whole model" in note and "numpy()[0] = 7" in note


def as_experts(old):
    return nn.ModuleList([*(copy.deepcopy(old) for _ in range(3)), nn.Linear(16, 3)])


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("lora", [None, {"r": 2, "use_dora": True}])
def test_replacements_and_adapters_stay_deferred(stored, lora, tmp_path):
    built().save_pretrained(tmp_path)
    source = open_source(tmp_path if stored else built, None, lora)
    paths = [name for name, _ in source.module.named_modules() if name.endswith("mlp")]
    assert_defers(with_replacements(source, paths, as_experts, None))


def test_other_weights_for_the_base_get_new_adapters(tmp_path):
    built().save_pretrained(tmp_path)
    program = compiled(built, "tp1", lora={"r": 2})
    assert_handles_of(program.model.given(program, tmp_path, 4), open_source(tmp_path, None, {"r": 2}).materialize(4))
    with pytest.raises(DsccError, match=r"the weights have no model\.embed_tokens\.weight"):
        program.model.given(program, {}, 4)


def truncate(files):
    files[0].write_bytes(files[0].read_bytes()[:-9])


@pytest.mark.parametrize("config", [True, False])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (truncate, r"cannot read the weights in .*model-00001"),
        (lambda files: files[1].unlink(), r"model-00002.*missing"),
        (lambda files: [file.unlink() for file in files], r"model-00001.*missing"),
        (lambda files: (files[0].parent / "model.safetensors.index.json").write_text("[]"), "is no index"),
    ],
)
def test_damaged_files_are_named(damage, message, config, tmp_path):
    built().save_pretrained(tmp_path, max_shard_size="8KB")
    if not config:
        (tmp_path / "config.json").unlink()
    damage(sorted(tmp_path.glob("*.safetensors")))
    with pytest.raises(DsccError, match=message):
        read_weights(tmp_path, 0)


def test_a_checkpoint_is_not_taken_for_weights(tmp_path):
    shutil.copytree(next((FIXTURES / "checkpoints").rglob("index.json")).parent, tmp_path / "step-2")
    for folder in (tmp_path, tmp_path / "step-2"):
        with pytest.raises(DsccError, match="load_checkpoint"):
            read_weights(folder, 0)


def test_weights_of_another_shape_are_named(tmp_path):
    built().save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"intermediate_size": 32}))
    with pytest.raises(DsccError, match=r"down_proj\.weight has shape \(16, 24\) in .*, and \(16, 32\) in the model"):
        read_weights(tmp_path, 0)


def starting_states(folder, program):
    tensors.SMALL = 32

    def state(**options):
        return dscc.initialize(program, config=sgd_config(), **options).full_state_dict()

    return state(seed=5), state(seed=5 + dist.get_rank()), state(weights=folder)


def test_ranks_start_from_the_models_own_weights(tmp_path):
    stored = built()
    stored.save_pretrained(tmp_path)
    states = run_program(partial(starting_states, tmp_path), compiled(built, "tp2pp2"), built)[0]
    seeded = open_model(built).materialize(5)
    for state, model in zip(states, (seeded, seeded, stored), strict=True):
        assert all(torch.equal(state[name], value) for name, value in model.state_dict().items())
