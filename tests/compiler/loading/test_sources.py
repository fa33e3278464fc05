"""Opening a model from a module, a function, a file, a script or a transformers folder."""

import dataclasses
import inspect
import json
import random
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from torch import nn

from dscc.compiler.ir.frames import is_user_file
from dscc.compiler.loading.source import open_model, parse_args
from dscc.runtime.spec.errors import DsccError
from dscc.runtime.spec.manifest.origin import Origin
from tests.models import fused_gpt
from tests.support.paths import MODELS

NET = """\
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.linear = nn.Linear(width, width)
"""
LOOP = "for _ in range(10**9):\n    model.linear(torch.ones(4)).sum().backward()\n"


@pytest.fixture(autouse=True)
def sandbox(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


def write(*parts, name="model.py"):
    path = Path(name).resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(map(textwrap.dedent, parts)))
    return path


def same_weights(a, b):
    return all(torch.equal(x, y) for x, y in zip(a.state_dict().values(), b.state_dict().values(), strict=True))


def tiny_qwen():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 1}
    return transformers.Qwen2Config(vocab_size=11, num_hidden_layers=3, **sizes)


def test_a_module_is_its_own_source():
    module = nn.Linear(2, 2)
    source = open_model(module)
    assert source.module is module and source.materialize(1) is module and source.origin is None
    with pytest.raises(DsccError, match="weight is on the meta device"):
        open_model(nn.Linear(2, 2, device="meta")).materialize(0)


@pytest.mark.parametrize("model", [fused_gpt.build_model, MODELS / "fused_gpt.py"])
def test_skeleton_and_weights_leave_the_generators_alone(model):
    torch.manual_seed(3)
    expected = fused_gpt.build_model()
    states = torch.get_rng_state(), random.getstate(), np.random.get_state()[1].tolist()
    source = open_model(model)
    assert all(parameter.is_meta for parameter in source.module.parameters())
    assert source.module.head.weight is source.module.tokens.weight
    assert source.module.layers[0].mixer.visible.sum() == 64 * 65 / 2
    assert same_weights(source.materialize(3), expected) and not same_weights(source.materialize(4), expected)
    assert torch.equal(torch.get_rng_state(), states[0])
    assert (random.getstate(), np.random.get_state()[1].tolist()) == states[1:]


def test_weights_larger_than_memory_are_not_allocated_and_large_buffers_are():
    def build(rows, buffer):
        module, shared = nn.Module(), nn.Parameter(torch.randn(rows, 2**20), requires_grad=False)
        module.a, module.b = shared, shared
        module.register_buffer("table", torch.zeros(buffer))
        return module.to("cuda")

    huge = open_model(build, {"rows": 2**20, "buffer": 1}).module
    assert huge.a is huge.b and huge.a.is_meta and not huge.a.requires_grad
    source = open_model(build, {"rows": 1, "buffer": 2**20})
    assert source.module.a.is_meta and source.module.table.sum() == 0 and source.materialize(0).a.is_cpu


def test_a_constructor_that_reads_its_weights_gets_them():
    def build():
        module = nn.LayerNorm(5000)
        module.scale = module.weight.sum().item()
        module.others = [module.bias] if listed else []
        return module

    listed = False
    module = open_model(build).module
    assert module.scale == 5000 and module.weight.is_meta
    listed = True
    with pytest.warns(UserWarning, match="reads its weights"):
        assert open_model(build).module.others[0].sum() == 0


def test_the_70b_shape():
    module = open_model(MODELS / "llama_8b.py", {"layers": 80, "width": 8192, "ffn": 28672, "heads": 64}).module
    assert sum(parameter.numel() for parameter in module.parameters() if parameter.is_meta) == 70_553_706_496
    assert module.model.rotary_emb.inv_freq[0] == 1


@pytest.mark.parametrize(
    ("model", "layers"),
    [
        ("fused_gpt.py", "layers"),
        ("loop_moe.py", "blocks"),
        ("skip_lm.py", "a"),
        ("skip_lm.py:SkipLM", "a"),
        ("torch_encoder.py", "encoder.layers"),
        ("training_script.py", "body"),
    ],
)
def test_args_reach_builders_constructors_configs_and_options(model, layers):
    assert len(open_model(MODELS / model).module.get_submodule(layers)) == 4
    source = open_model(MODELS / model, {"depth": 2})
    assert len(source.module.get_submodule(layers)) == len(source.materialize(0).get_submodule(layers)) == 2
    with pytest.raises(DsccError, match=r"(?s)'depht'.*nearest names are depth"):
        open_model(MODELS / model, {"depht": 2})
    assert not list(Path().iterdir())


def test_an_arg_is_applied_once():
    path = write(NET, "def build_model(width=1):\n    return Net(2 * width)\n")
    assert open_model(path, {"width": 3}).module.linear.in_features == 6


def test_a_named_instance_is_built_again_under_each_seed():
    source = open_model(f"{write(NET, 'small, big = None, None; big = Net(8)')}:big", {"width": 6})
    assert source.module.linear.weight.shape == (6, 6) and source.module.linear.weight.is_meta
    assert same_weights(source.materialize(1), source.materialize(1))
    assert not same_weights(source.materialize(1), source.materialize(2))


def test_hooks_are_functions_of_the_right_arity():
    source = open_model(write(NET, "def loss(output, batch): return 7\ndef schedule(): pass\noptimizer = nn.ReLU()\n"))
    assert source.loss(None, None) == 7
    assert source.schedule is source.optimizer is source.example is source.dataset is None


def test_an_ordinary_file_runs_whole():
    source = open_model(
        write(NET, "Net.flag = 5\nseen = []\nfor i in range(3): seen.append(i)\ndef dataset(): return seen")
    )
    assert source.module.flag == 5 and source.dataset() == [0, 1, 2]


def test_a_script_keeps_what_shapes_its_model_and_nothing_else():
    write("abc", name="corpus.txt")
    script = """
        import argparse
        import a_logger_that_is_not_installed
        parser = argparse.ArgumentParser()
        group = parser.add_argument_group("model")
        group.add_argument("--extra-width", type=int, default=0)
        parser.add_argument("--data", required=True)
        args = parser.parse_args()
        with open("log.txt", "w") as f:
            f.write("started")
        with open("corpus.txt") as f:
            text = f.read()
        model = Net(len(text) + args.extra_width).cuda()
        bias = model.linear.bias
        nn.init.constant_(bias, 2)
        for parameter in model.parameters():
            parameter.requires_grad = False
        torch.save(model.state_dict(), "first.pt")
        model = nn.parallel.DistributedDataParallel(model)
        optimizer = torch.optim.SGD(model.parameters())
    """
    source = open_model(write(NET, script, LOOP, "model.load_state_dict(torch.load('best.pt'))"), {"extra_width": 2})
    linear = source.materialize(0).linear
    assert linear.bias.tolist() == [2] * 5 and not linear.weight.requires_grad and source.optimizer is None
    assert sorted(path.name for path in Path().iterdir()) == ["corpus.txt", "model.py"]


@pytest.mark.parametrize(
    "training",
    [
        f"def main():\n    model = Net()\n{textwrap.indent(LOOP, '    ')}main()",
        "from elsewhere import train\nmodel = Net()\ntrain(model)",
        "from elsewhere import Trainer\nmodel = Net()\nt = Trainer(model)\nt.train()",
        "class Job:\n    def go(self, model):\n        model().backward()\nmodel = Net()\nJob().go(model)",
        "from elsewhere import scaler\nscaler.fit([])\nWIDTH = 4\nmodel = Net(WIDTH)\n" + LOOP,
    ],
)
def test_training_is_recognised_in_its_usual_forms(training):
    assert open_model(write(NET, training)).materialize(0).linear.in_features == 4


@pytest.mark.parametrize("statement", ["from sizes import WIDTH", "from .sizes import WIDTH"])
def test_siblings_are_each_folders_own_and_part_of_the_fingerprint(statement):
    def opened(folder, width):
        write(f"WIDTH = {width}", name=f"{folder}/sizes.py")
        return open_model(write(NET, f"{statement}\ndef build_model(): return Net(WIDTH)", name=f"{folder}/model.py"))

    sources = [opened("one", 3), opened("two", 5), opened("one", 10)]
    assert [source.module.linear.in_features for source in sources] == [3, 5, 10]
    assert sources[0].origin != sources[2].origin == opened("one", 10).origin


def test_an_origin_survives_json():
    origin = open_model(f"{write(NET).name}:Net", {"width": 2}).origin
    stored = Origin(**json.loads(json.dumps(dataclasses.asdict(origin))))
    assert stored.model == f"{Path('model.py').resolve()}:Net"
    assert open_model(stored.model, stored.args).origin == origin
    assert open_model(stored.model, {"width": 3}).origin.fingerprint != origin.fingerprint


@pytest.mark.parametrize(("header", "encoding"), [("", "utf-8-sig"), ("# coding: latin-1", "latin-1")])
def test_encodings_and_line_numbers(header, encoding):
    config = "from dataclasses import dataclass\n@dataclass\nclass Config:\n    field: Undefined = 1\n"
    text = f"{header}\nfrom __future__ import annotations  # é\n{NET}{config}model = Net()\n{LOOP}"
    Path("model.py").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    lines, number = inspect.getsourcelines(type(open_model("model.py").module))
    assert (lines[0], number) == ("class Net(nn.Module):\n", 6)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("def broken(:", r"cannot load model.py: .*\n  model.py:8   def broken\(:"),
        ("1 / 0", r"ZeroDivisionError.*\n  model.py:8   1 / 0"),
        ("raise SystemExit(3)", r"exits with 3\n  model.py:8"),
        ("def build_model(): return Net(-1)", r"negative dimension.*\n  model.py:7   self.linear = "),
        ("def build_model(): Net()", "build_model gives NoneType, not a torch.nn.Module"),
        ("def build_model(depth): pass", r"(?s)needs a value for depth\n  model.py:8.*--arg depth=VALUE"),
        ("class Other(nn.Module): pass", "several models: Net, Other\n  name one, as in model.py:Other"),
        ("del Net", "defines no model"),
    ],
)
def test_a_bad_file_is_refused(text, message):
    with pytest.raises(DsccError, match=message):
        open_model(write(NET, text))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("modle.py", "no file or folder modle.py\n  the nearest names are model.py"),
        ("model.py:Nett", "defines no Nett\n  the nearest names are Net"),
        (".", "has no config.json"),
        (3, "type int is no model"),
    ],
)
def test_a_bad_name_is_refused(model, message):
    write(NET)
    with pytest.raises(DsccError, match=message):
        open_model(model)


def test_a_transformers_folder_loads_in_float32_for_training():
    saved = transformers.Qwen2ForCausalLM(tiny_qwen()).bfloat16()
    saved.save_pretrained("saved")
    source = open_model("saved")
    for module in source.module, source.materialize(0):
        assert module.training and module.dtype == torch.float32
    assert torch.equal(source.materialize(0).lm_head.weight, saved.lm_head.weight.float())
    assert source.tokenizer is None and open_model(source.origin.model).origin == source.origin
    loader = open_model(lambda: transformers.AutoModelForCausalLM.from_pretrained("saved"))
    assert loader.module.lm_head.weight.is_meta and same_weights(loader.materialize(0), saved)


def test_a_config_alone_is_initialised_under_the_seed():
    tiny_qwen().save_pretrained("bare")
    source = open_model("bare", {"num_hidden_layers": 2})
    assert len(source.module.model.layers) == len(source.module.config.layer_types) == 2
    assert same_weights(source.materialize(1), source.materialize(1))
    assert not same_weights(source.materialize(1), source.materialize(2))
    with pytest.raises(DsccError, match="nearest names are num_hidden_layers"):
        open_model("bare", {"num_hiden_layers": 2})
    Path("bare/pytorch_model.bin").touch()
    with pytest.raises(DsccError, match="pickled"):
        source.materialize(0)


def test_code_that_comes_with_a_model_is_not_run():
    write(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}), name="own/config.json")
    with pytest.raises(DsccError, match="runs no code"):
        open_model("own")


def test_parse_args():
    pairs = ["a=2", "b=1e-3", "c=true", "d=False", "e=(1, 2)", "f=gelu", "g=x=y", "h="]
    assert list(parse_args(pairs).values()) == [2, 0.001, True, False, [1, 2], "gelu", "x=y", ""]
    with pytest.raises(DsccError, match="NAME=VALUE"):
        parse_args(["depth"])


def test_whose_files_are_the_users():
    assert all(is_user_file(path) for path in (__file__, transformers.__file__))
    assert not any(is_user_file(inspect.getfile(thing)) for thing in (nn.Linear, json, open_model, Origin))
