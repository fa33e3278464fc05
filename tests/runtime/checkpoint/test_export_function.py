"""An export computes what was trained: as a stock model if it is one, and otherwise by the code in its README."""

import json
import os
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F
from transformers.models.llama import modeling_llama

import dscc
from dscc.commands.export import run as export
from dscc.runtime.checkpoint.model.user_code import patches_in
from dscc.runtime.spec.errors import DsccError
from tests.runtime.checkpoint.test_export import BATCHES, follow_instructions, from_pretrained, loss_of, tensors_in
from tests.runtime.program.test_saved_programs import FIXTURES, moved
from tests.support.harness import VOCAB, noisy, run_ranks, sgd_config, share, tokens

BUILDER = """
import torch, transformers
def build_model():
    return transformers.LlamaForCausalLM.from_pretrained({folder!r})
"""


def llama(kind=transformers.LlamaForCausalLM, **fields):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    return kind(transformers.LlamaConfig(vocab_size=VOCAB, initializer_range=0.3, **sizes | fields))


@pytest.fixture
def base(tmp_path):
    noisy(llama).save_pretrained(tmp_path / "base")
    return tmp_path / "base"


def one_step(program, folder, **options):
    """Saves to `run` and exports to `out`. Returns the loss on the first batch."""
    engine = dscc.initialize(program, config=sgd_config(), **options)
    engine.train_batch(share(engine, BATCHES[0]))
    engine.save_checkpoint(folder / "run")
    engine.export(folder / "out")
    return engine.eval_batch(share(engine, BATCHES[0])).item()


def on_a_rank(job, *args, **options):
    return run_ranks(partial(job, *args, **options), 1)[0]


def compile_and_step(model, folder, schedule=None, start=None, **options):
    sch = dscc.create_schedule(model, example=tokens(2), **options)
    if schedule:
        schedule(sch)
    return one_step(dscc.compile(sch, plan="tp1"), folder, **start or {})


def load_and_step(folder):
    return one_step(dscc.load(folder / "program"), folder)


def loss_by_readme(folder, cwd=None, **names):
    if cwd:
        os.chdir(cwd)
    (code,) = (part.partition("```")[0] for part in (folder / "README.md").read_text().split("```python\n")[1:])
    names["FOLDER"] = folder
    exec(code.replace("model = ...", ""), names)
    if "engine" in names:
        return names["engine"].eval_batch([BATCHES[0]]).item()
    return loss_of(names["model"])


def assert_not_stock(folder, loss, **options):
    with pytest.raises((OSError, ValueError)):
        transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert on_a_rank(loss_by_readme, folder, **options) == pytest.approx(loss, rel=1e-5)


def swiglu(gate, up):
    return F.silu(gate) * up


def other_gate(sch):
    sch.replace(sch.find(swiglu), lambda gate, up: gate.cos() * up)


def a_pass(sch):
    def to_tanh(graph):
        for node in graph.find_nodes(op="call_function", target=torch.ops.aten.silu.default):
            node.target = torch.ops.aten.tanh.default

    sch.add_pass(to_tanh)


def doubled_attention(query, key, value, **options):
    return 2 * F.scaled_dot_product_attention(query, key, value, **options)


def own_attention(sch):
    sch.replace_attention(impl=doubled_attention)


@pytest.mark.parametrize("schedule", [other_gate, a_pass, own_attention])
def test_a_rewritten_graph_comes_with_its_program(tmp_path, base, schedule):
    loss = on_a_rank(compile_and_step, base, tmp_path, schedule)
    assert_not_stock(tmp_path / "out", loss)
    assert not [x for x in (tmp_path / "out").rglob("*") if x.is_file() and bytes(tmp_path) in x.read_bytes()]


@pytest.mark.parametrize("lora", [None, {"r": 2, "init_lora_weights": False}])
def test_a_files_own_schedule_is_compiled_again(tmp_path, base, lora):
    steps = "def schedule(sch):\n    gate = lambda a, b: torch.nn.functional.silu(a) * b\n"
    steps += "    sch.replace(sch.find(gate), lambda a, b: a.cos() * b)\n"
    (tmp_path / "net.py").write_text(BUILDER.format(folder=str(base)) + steps)
    loss = on_a_rank(compile_and_step, tmp_path / "net.py", tmp_path, lora=lora)
    assert_not_stock(tmp_path / "out", loss, cwd=tmp_path)
    if lora:
        with pytest.raises(DsccError, match="cannot be merged"):
            export.run(tmp_path / "run", tmp_path / "merged", None, True)


def test_so_is_that_of_a_program_that_does_not_record_it(tmp_path, base):
    steps = "def schedule(sch):\n    sch.replace_attention(impl=twice)\n"
    steps += "def twice(*qkv, **options):\n"
    steps += "    return 2 * torch.nn.functional.scaled_dot_product_attention(*qkv, **options)\n"
    (tmp_path / "net.py").write_text(BUILDER.format(folder=str(base)) + steps)
    dscc.compile(tmp_path / "net.py", plan="tp1", example=tokens(2)).save(tmp_path / "program")
    file = tmp_path / "program" / "manifest.json"
    entries = json.loads(file.read_text())
    del entries["recipe"]["rewrites_graph"]
    file.write_text(json.dumps(entries))
    assert_not_stock(tmp_path / "out", on_a_rank(load_and_step, tmp_path), cwd=tmp_path)


def test_an_edited_program_comes_with_the_edit(tmp_path, base):
    dscc.compile(base, plan="tp1", example=tokens(2)).save(tmp_path / "program")
    source = tmp_path / "program" / "model.py"
    assert "F.silu" in source.read_text()
    source.write_text(source.read_text().replace("F.silu", "torch.cos"))
    assert_not_stock(tmp_path / "out", on_a_rank(load_and_step, tmp_path))


def test_a_patch_counts_where_only_the_compiling_process_had_it(tmp_path, base, monkeypatch):
    monkeypatch.setattr(modeling_llama, "rotate_half", lambda x: x)
    dscc.compile(base, plan="tp1", example=tokens(2)).save(tmp_path / "program")
    monkeypatch.undo()
    assert_not_stock(tmp_path / "out", on_a_rank(load_and_step, tmp_path))


def keeping_steps(sch):
    sch.checkpoint(sch.find(swiglu))
    sch.replace_attention(impl="flex")
    sch.shard_col("gate_proj")


def test_steps_that_keep_the_function_export_as_stock(tmp_path, base):
    loss = on_a_rank(compile_and_step, base, tmp_path, keeping_steps)
    assert loss_of(from_pretrained(tmp_path / "out")) == pytest.approx(loss, rel=1e-5)


class Scaled(transformers.LlamaForCausalLM):
    def forward(self, input_ids, labels):
        return super().forward(inputs_embeds=3 * self.model.embed_tokens(input_ids), labels=labels)


class WithAHelper(transformers.LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)

    def count(self):
        return 1


def subclassed():
    return llama(Scaled)


def hooked():
    model = llama()
    model.model.norm.register_forward_hook(lambda module, args, result: 2 * result)
    return model


def patched():
    model = llama()
    model.model.layers[0].mlp.act_fn.forward = torch.tanh
    return model


def rescaled():
    model = llama()
    model.model.layers[0].self_attn.scaling = 2.0
    return model


def stretched():
    model = llama()
    model.model.rotary_emb.inv_freq /= 4
    return model


def reconfigured():
    model = llama()
    model.config.rms_norm_eps = 0.5
    return model


def with_a_layer_swapped():
    model = llama()
    model.model.layers[0].mlp.act_fn = nn.ReLU()
    return model


def loss_of_rebuilt(folder, build):
    return loss_of(follow_instructions(folder, model=build()))


@pytest.mark.parametrize(
    "build", [subclassed, hooked, patched, rescaled, stretched, reconfigured, with_a_layer_swapped]
)
def test_a_changed_model_is_a_state_dict(tmp_path, build):
    loss = on_a_rank(compile_and_step, build, tmp_path)
    assert not (tmp_path / "out" / "config.json").exists()
    assert loss_of_rebuilt(tmp_path / "out", build) == pytest.approx(loss, rel=1e-5)


def with_the_usual_changes():
    model = llama(WithAHelper)
    model.resize_token_embeddings(VOCAB + 3, mean_resizing=False)
    model.config.pad_token_id, model.config.use_cache = 2, False
    model.enable_input_require_grads()
    model.lm_head.weight = model.model.embed_tokens.weight
    model.generation_config.max_new_tokens = 5
    return model


def test_changes_that_the_config_can_say_export_as_stock(tmp_path):
    loss = on_a_rank(compile_and_step, with_the_usual_changes, tmp_path)
    loaded = from_pretrained(tmp_path / "out")
    assert loss_of(loaded) == pytest.approx(loss, rel=1e-5)
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight and loaded.generation_config.max_new_tokens == 5


def test_patches_to_a_class_or_a_registry_are_found(monkeypatch):
    model = llama()
    assert patches_in(model) == ()
    monkeypatch.setitem(modeling_llama.ALL_ATTENTION_FUNCTIONS._global_mapping, "mine", doubled_attention)
    assert patches_in(model) == ()
    model.config._attn_implementation = "mine"
    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", lambda self, x: x)
    assert patches_in(model) == (
        "LlamaMLP.forward is replaced",
        "ALL_ATTENTION_FUNCTIONS['mine'] is not that of transformers",
    )


def t5(scaled):
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
    config = transformers.T5Config(vocab_size=VOCAB, tie_word_embeddings=scaled, **sizes)
    model = transformers.T5ForConditionalGeneration(config)
    model.lm_head.weight = nn.Parameter(torch.randn(VOCAB, 16))
    return model


@pytest.mark.parametrize("scaled", [False, True])
def test_only_the_ties_that_trained_are_left_to_loading(tmp_path, scaled):
    loss = on_a_rank(compile_and_step, partial(t5, scaled), tmp_path)
    loaded = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "out")
    assert loss_of(loaded) == pytest.approx(loss, rel=1e-5)
    assert loaded.encoder.embed_tokens.weight is loaded.shared.weight is not loaded.lm_head.weight
    assert not [name for name in tensors_in(tmp_path / "out") if "embed_tokens" in name]


def test_what_transformers_keeps_in_fp32_is_not_cast(tmp_path):
    on_a_rank(compile_and_step, partial(t5, True), tmp_path)
    export.run(tmp_path / "run", tmp_path / "half", "fp16", False)
    dtypes = {name: x.dtype for name, x in tensors_in(tmp_path / "half").items()}
    assert (
        {name for name, dtype in dtypes.items() if dtype is torch.float32}
        == {x for x in dtypes if ".wo." in x}
        != set()
    )
    assert json.loads(Path(tmp_path, "half", "config.json").read_text())["dtype"] == "float16"


class WithAnExactHead(transformers.LlamaForCausalLM):
    _keep_in_fp32_modules_strict = ("lm_head",)


def test_nor_is_what_trained_in_fp32_beside_16_bits(tmp_path):
    on_a_rank(compile_and_step, partial(llama, WithAnExactHead), tmp_path, dtype="bf16")
    export.run(tmp_path / "run", tmp_path / "half", "bf16", False)
    for folder in (tmp_path / "out", tmp_path / "half"):
        assert [name for name, x in tensors_in(folder).items() if x.dtype is torch.float32] == ["lm_head.weight"]
        assert json.loads((folder / "config.json").read_text())["dtype"] == "bfloat16"


def export_released(run):
    program = dscc.load(run / "program").on(dscc.Plan.parse("tp1"))
    dscc.initialize(program, config=sgd_config()).export(run / "out")


@pytest.mark.parametrize("activation", ["F.silu", "torch.cos"])
def test_a_released_program_is_stock_unless_it_is_edited(tmp_path, activation):
    run = moved(FIXTURES / "version-1" / "programs" / "flex", tmp_path / "run")
    source = run / "program" / "model.py"
    source.write_text(source.read_text().replace("F.silu", activation))
    on_a_rank(export_released, run)
    assert (run / "out" / "config.json").exists() == (activation == "F.silu")
