"""The model that dscc loads is the one that transformers would load, or it is refused."""

import json
import logging
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

import dscc
from dscc.compiler.deferred import tensors
from dscc.compiler.loading.source import open_model
from dscc.compiler.loading.weights import read_weights, weights_of
from dscc.runtime.engine.initial_weights import starting_weights
from dscc.runtime.rank.weights import real
from dscc.runtime.spec.errors import DsccError
from dscc.runtime.spec.init import Init
from tests.compiler.deferred.test_weights import DECODER, FAMILIES, SIZES, built
from tests.support.harness import compiled, lone_loss, lone_rank, tokens

BUILDER = "import transformers\ndef build_model():\n    return transformers.{}.from_pretrained('m')\n"
FORMS = ["m", "net.py"]
UP = "model.layers.0.mlp.up_proj.weight"


@pytest.fixture(autouse=True)
def sandbox(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tensors, "SMALL", 32)
    torch.manual_seed(7)


@pytest.fixture
def notes(monkeypatch):
    found = []
    monkeypatch.setattr(logging.getLogger("dscc.weights"), "warning", lambda text, *args: found.append(text % args))
    return found


def store(model=None, change=dict, loader=None, **fields):
    """Saves a model in `m` with changed weights and config fields, and a file that loads it."""
    model = model or built(tie_word_embeddings=False)
    model.save_pretrained("m")
    save_file(change(load_file("m/model.safetensors")), "m/model.safetensors", {"format": "pt"})
    config = Path("m/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | fields))
    Path("net.py").write_text(BUILDER.format(loader or type(model).__name__))
    return model


def bert(name, **fields):
    return getattr(transformers, name)(transformers.BertConfig(**SIZES, vocab_size=23, **fields))


def without(*words):
    return lambda state: {key: x for key, x in state.items() if not any(word in key for word in words)}


def loaded(model, args=None):
    return weights_of(open_model(model, args).materialize, 0)


def assert_same_loss(model, want):
    program, batch = compiled(model, "tp1"), tokens(2)
    got = lone_loss(lone_rank(program, program.model.weights(0)), batch, training=False)
    assert got.item() == pytest.approx(want.eval()(**batch).loss.item(), rel=1e-5)
    return program


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", ["LlamaForCausalLM", "T5ForConditionalGeneration"])
def test_a_stored_head_that_differs_is_not_tied(name, form):
    extra = {"decoder_start_token_id": 0} if "T5" in name else {}
    model = store(built(name, **extra), lambda state: state | {"lm_head.weight": torch.randn(23, 16)})
    program = assert_same_loss(form, type(model).from_pretrained("m"))
    assert ("lm_head.weight",) in [layout.names for layout in program.manifest.parameters]


@pytest.mark.parametrize("form", FORMS)
def test_a_stored_head_that_is_equal_stays_tied(form):
    store(built(), lambda state: state | {"lm_head.weight": state["model.embed_tokens.weight"].clone()})
    module = open_model(form).module
    assert module.lm_head.weight is module.model.embed_tokens.weight


@pytest.mark.parametrize(("form", "architectures"), [("net.py", ["BertForMaskedLM"]), ("m", None)])
def test_a_tied_head_with_a_large_bias_is_loaded(form, architectures, monkeypatch):
    monkeypatch.setattr(tensors, "SMALL", 20)
    model = bert("BertForMaskedLM")
    nn.init.normal_(model.cls.predictions.bias)
    assert_same_loss(form, store(model, architectures=architectures))


@pytest.mark.parametrize("lora", [None, {"r": 2}])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lm_head.weight": torch.ones(23, 16)}, r"lm_head\.weight is tied to model\.embed_tokens\.weight"),
        ({UP: torch.ones(24, 16).to(torch.float8_e4m3fn)}, r"up_proj\.weight is quantised"),
        ({UP: torch.ones(24, 16, dtype=torch.int8)}, r"up_proj\.weight is quantised"),
        ({UP.replace("0", "2"): torch.ones(24, 16)}, r"hold model\.layers\.2\.mlp"),
        ({f"{UP}_scale": torch.ones(1)}, r"hold .*weight_scale"),
    ],
)
def test_given_weights_must_fit(change, message, lora):
    program, state = compiled(built, "tp1", lora=lora), built().state_dict()
    starting_weights(program, state | {"score.weight": torch.ones(2, 16)}, 0, Init.SERIAL)
    save_file({key: x.clone() for key, x in (state | change).items()}, "w.safetensors")
    for weights in (state | change, "w.safetensors"):
        with pytest.raises(DsccError, match=message):
            starting_weights(program, weights, 0, Init.SERIAL)


def renamed(old, new):
    return lambda state: {key.replace(old, new, 1): x for key, x in state.items()}


@pytest.mark.parametrize("load", [lambda: loaded("m"), lambda: loaded("net.py"), lambda: read_weights("m", 0)])
@pytest.mark.parametrize(
    ("change", "fields", "message"),
    [
        (renamed("", "_orig_mod."), {}, r"(?s)no weights for lm_head\.weight.*holds _orig_mod\.lm_head\.weight"),
        (renamed("lm_head", "output"), {}, r"(?s)no weights for lm_head\.weight of.*holds output\.weight"),
        (without("lm_head"), {}, r"no weights for lm_head\.weight of"),
        (without(UP), {}, rf"no weights for {UP} of"),
        (dict, {"num_hidden_layers": 3}, r"no weights for model\.layers\.2"),
        (dict, {"num_hidden_layers": 1}, r"holds model\.layers\.1"),
        (lambda state: state | {UP.replace("weight", "bias"): torch.ones(24)}, {}, r"holds .*up_proj\.bias"),
    ],
)
def test_weights_that_do_not_fit_are_refused_by_name(change, fields, message, load):
    store(change=change, **fields)
    with pytest.raises(DsccError, match=message):
        load()


def test_layers_that_the_user_takes_out_are_dropped():
    want = store()
    weights = loaded("m", {"num_hidden_layers": 1})
    assert torch.equal(weights[UP], want.get_parameter(UP)) and UP.replace("0", "1") not in weights


@pytest.mark.parametrize(
    ("make", "new", "fresh"),
    [
        (lambda: built(), "LlamaForSequenceClassification", "score.weight"),
        (lambda: built(tie_word_embeddings=False), "LlamaForSequenceClassification", "score.weight"),
        (lambda: built("LlamaModel"), "LlamaForCausalLM", "lm_head.weight"),
        (lambda: bert("BertForMaskedLM"), "BertForSequenceClassification", "bert.pooler.dense.bias"),
    ],
)
def test_a_head_for_another_task_starts_fresh_and_says_so(make, new, fresh, notes):
    want = store(make(), loader=new).get_input_embeddings().weight
    sources = [open_model("m", {"architectures": [new]}), open_model("net.py")]
    assert not notes
    for source in sources:
        assert torch.equal(source.materialize(0).get_input_embeddings().weight, want)
        assert fresh in notes.pop() and not notes


def test_so_does_one_that_the_config_was_edited_for(notes):
    store(architectures=["LlamaForSequenceClassification"])
    assert "score.weight" in loaded("m") and "start fresh" in notes[0]


def test_another_task_excuses_no_gap_in_the_body():
    store(change=without(UP))
    with pytest.raises(DsccError, match=UP):
        loaded("m", {"architectures": ["LlamaForSequenceClassification"]})


@pytest.mark.parametrize(
    "file",
    [
        *("model.gguf", "tf_model.h5", "flax_model.msgpack", "onnx/model.onnx", "original/consolidated.00.pth"),
        *("model.safetensors.part", ".cache/huggingface/download/x.incomplete", "checkpoint-5/model.safetensors"),
    ],
)
def test_a_folder_with_weights_of_another_kind_is_refused(file, notes):
    store()
    Path("m/model.safetensors").unlink()
    Path("m/training_args.bin").touch()
    assert loaded("m") and "holds no weights, so the model starts fresh" in notes[0]
    Path("m", file).parent.mkdir(parents=True, exist_ok=True)
    Path("m", file).touch()
    for load in (lambda: loaded("m"), lambda: read_weights("m", 0)):
        with pytest.raises(DsccError, match=file):
            load()


def test_a_git_lfs_pointer_compiles_and_is_refused_as_weights():
    store(built())
    Path("m/model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n")
    source = open_model("m")
    with pytest.raises(DsccError, match=r"model\.safetensors: it is only a Git LFS pointer"):
        weights_of(source.materialize, 0)


def in_fp8(block, suffix="_scale_inv"):
    """A change that quantises the projections by blocks, and what it is told that they then stand for."""
    restored = {}

    def change(state):
        for key, x in [(key, x) for key, x in state.items() if "proj" in key]:
            scales = torch.rand(-(-x.size(0) // block), -(-x.size(1) // block)) + 0.5
            each = scales.repeat_interleave(block, 0).repeat_interleave(block, 1)[: x.size(0), : x.size(1)]
            state |= {key: (x / each).to(torch.float8_e4m3fn), key + suffix: scales}
            restored[key] = state[key].float() * each
        return state

    return change, restored


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("block", [8, 16])  # 24 rows end in half a block of 16.
@pytest.mark.parametrize("has_gpu", [False, True])
def test_fp8_is_dequantised(form, block, has_gpu, monkeypatch):
    change, restored = in_fp8(block)
    store(change=change, quantization_config={"quant_method": "fp8", "weight_block_size": [block, block]})
    if has_gpu:
        quantizer = transformers.quantizers.quantizer_finegrained_fp8
        monkeypatch.setattr(quantizer, "is_torch_xpu_available", lambda: True)
    source = open_model(form)
    assert "quantization_config" not in source.module.config.to_dict()
    for weights in (weights_of(source.materialize, 0), source.materialize(0).state_dict()):
        assert all(torch.equal(real(weights[key]), x) for key, x in restored.items())


def test_mxfp4_is_dequantised():
    def change(state):
        for key in [key for key in state if key.endswith(("gate_up_proj", "down_proj"))]:
            experts, inputs, outputs = state.pop(key).shape
            state[f"{key}_blocks"] = torch.full((experts, outputs, inputs // 32, 16), 0x33, dtype=torch.uint8)
            state[f"{key}_scales"] = torch.full((experts, outputs, inputs // 32), 125, dtype=torch.uint8)
        return state

    model = built("GptOssForCausalLM", hidden_size=32, intermediate_size=32)
    store(model, change, quantization_config={"quant_method": "mxfp4"})
    assert real(loaded("m")["model.layers.1.mlp.experts.down_proj"]).unique().tolist() == [1.5 / 4]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("config", "message"),
    [
        (None, "float8_e4m3fn in .*no quantization_config"),
        ({"quant_method": "fp8"}, "its scales are missing"),
        ({"quant_method": "other"}, "quantised with other"),
        ({"quant_method": "gptq", "bits": 4}, "quantised with gptq"),
    ],
)
def test_other_quantised_values_are_refused(config, message, form):
    store(change=in_fp8(8, "_scale")[0], **{"quantization_config": config} if config else {})
    with pytest.raises(DsccError, match=message):
        loaded(form)


def test_a_module_that_was_loaded_without_its_scales_is_refused():
    store(change=in_fp8(8, "_scale")[0], quantization_config={"quant_method": "other"})
    with pytest.raises(DsccError, match="is quantised"):
        open_model(transformers.AutoModelForCausalLM.from_pretrained("m"))


@pytest.mark.parametrize("architectures", [None, ["MyOwnModel"], ["AutoModel"]])
@pytest.mark.parametrize(
    "make",
    [
        built,
        lambda: built("LlamaForSequenceClassification"),
        lambda: bert("BertForMaskedLM"),
        lambda: bert("BertLMHeadModel", is_decoder=True),
        lambda: built("T5ForConditionalGeneration"),
    ],
)
def test_the_weights_show_the_class(make, architectures):
    model = store(make(), architectures=architectures)
    assert type(open_model("m").module) is type(model)


def test_a_class_that_nothing_shows_is_refused():
    store(change=lambda state: state | {"reward.weight": torch.ones(1, 16)}, architectures=["Reward"])
    with pytest.raises(DsccError, match="its weights fit none"):
        open_model("m")
    with pytest.raises(DsccError, match=r"(?s)no model class LlamaForCasualLM.*LlamaForCausalLM"):
        open_model("m", {"architectures": ["LlamaForCasualLM"]})
    transformers.BertConfig(**SIZES).save_pretrained("bare")
    with pytest.raises(DsccError, match=r"(?s)no weights to show one.*BertForMaskedLM.*--arg"):
        open_model("bare")


@pytest.mark.parametrize(
    ("stored", "args", "want"),
    [
        ({}, {"hidden_size": 64}, {"head_dim": 16}),
        ({}, {"num_attention_heads": 2}, {"head_dim": 8, "num_key_value_heads": 2}),
        ({}, {"hidden_size": 64, "head_dim": 4}, {"head_dim": 4}),
        (
            {"head_dim": 6, "num_key_value_heads": 2},
            {"num_attention_heads": 8},
            {"head_dim": 6, "num_key_value_heads": 2},
        ),
    ],
)
def test_derived_fields_follow_unless_given(stored, args, want):
    transformers.LlamaConfig(**DECODER | stored).save_pretrained("bare")
    config = open_model("bare", args).module.config
    assert {name: getattr(config, name) for name in want} == want


def test_they_follow_in_nested_configs_and_dataclasses():
    @dataclass
    class Sizes:
        width: int = 4
        inner: int | None = None

        def __post_init__(self):
            self.inner = self.inner or 4 * self.width

    def holder(config):
        def build(config=config):
            module = nn.Linear(1, 1)
            module.sizes = config
            return module

        return build

    def sizes(config, args):
        return open_model(holder(config), args).module.sizes

    assert sizes(Sizes(), {"width": 8}) == Sizes(8, 32) and sizes(Sizes(inner=5), {"width": 8}) == Sizes(8, 5)
    llava = transformers.LlavaConfig(text_config=transformers.LlamaConfig(**DECODER))
    assert sizes(llava, {"text_config.hidden_size": 64}).text_config.head_dim == 16
    t5 = transformers.T5Config(**FAMILIES["T5ForConditionalGeneration"])
    assert sizes(t5, {"feed_forward_proj": "gated-silu"}).dense_act_fn == "silu"


def test_a_model_recorded_before_fields_followed_opens_as_it_was():
    transformers.LlamaConfig(**DECODER).save_pretrained("bare")
    origin = open_model("bare", {"hidden_size": 64}).origin
    old = type(origin)(origin.model, origin.args, origin.fingerprint)
    assert [open_model("bare", origin.args, x).module.config.head_dim for x in (origin, old)] == [16, 4]


SCRIPT = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self, width=4, dropout=0.1):
        super().__init__()
        self.linear, self.drop = nn.Linear(width, width), nn.Dropout(dropout)

def scale(net):
    net.linear.weight.data.mul_(2)
{top}
def main(args=None):
    {main}
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(9):
        model(1).backward()
    model.load_state_dict(torch.load("best.pt"))

if __name__ == "__main__":
    main()
"""


def script(main, top=""):
    Path("script.py").write_text(SCRIPT.format(main=main, top=top))
    return "script.py"


@pytest.mark.parametrize(
    ("main", "top"),
    [
        ("with torch.device('cpu'):\n        model = Net(dropout=0.0)", ""),
        ("model = Net(4, args.dropout)", ""),
        ("model = Net(**vars(args))", ""),
        ("model = Net.load('x')", ""),
        ("model = nn.Sequential(Net(), nn.ReLU())", ""),
        ("model = Net().half()", ""),
        ("model = Net()\n    model.drop.p = 0.0", ""),
        ("model = Net()\n    scale(model)", ""),
        ("model = Net()\n    for p in model.linear.parameters():\n        p.requires_grad = False", ""),
        ("model = make()", "def make():\n    return Net(dropout=0.0)"),
        ("model = KINDS[args.kind]()", "KINDS = {'net': Net}"),
        ("model.apply(scale)", "model = Net()"),
    ],
)
def test_a_script_whose_main_builds_another_model_is_asked_for_a_builder(main, top):
    with pytest.raises(DsccError, match=r"(?s)script\.py:\d+ .*define build_model\(\)"):
        open_model(script(main, top))


@pytest.mark.parametrize(
    ("main", "args", "dropout"),
    [
        ("model = Net(4).to(args.device)\n    model.train()\n    print(model)", {}, 0.1),
        ("model = Net()\n    model = nn.parallel.DistributedDataParallel(model)", {}, 0.1),
        ("print(Net())\n    out = Net()(1)", {}, 0.1),
        ("model = Net(args.width, dropout=0.0)", {"width": 2, "dropout": 0.0}, 0.0),
    ],
)
def test_a_script_whose_main_builds_the_same_model_opens(main, args, dropout):
    assert open_model(script(main), args).module.drop.p == dropout


@pytest.mark.parametrize("name", ["optimizer", "scheduler"])
def test_a_hook_with_other_arguments_is_refused(name):
    hook = f"def {name}(model, rate): pass"
    with pytest.raises(DsccError, match=rf"(?s){name}\(\) of script.py takes other arguments.*script.py:\d+"):
        open_model(script("model = Net()", hook))
    assert getattr(open_model(script(f"model = Net()\n    own = {name}(model, 1)", hook)), name) is None


def test_a_program_of_format_1_with_a_credential_among_its_arguments_opens():
    Path("net.py").write_text(
        "from tests.compiler.deferred.test_weights import built\ndef build_model(token): return built()"
    )
    compiled("net.py", "tp1", args={"token": "hf_secret"}).save("program")
    entries = json.loads(Path("program/manifest.json").read_text())
    origin = entries["recipe"]["origin"]
    entries["recipe"]["origin"] = {"model": origin["model"], "args": {"token": "hf_secret"}, "fingerprint": "with it"}
    Path("program/manifest.json").write_text(json.dumps(entries))
    assert UP in dscc.load("program").model.weights(0)


def test_a_wrapped_model_has_its_tokenizer():
    def wrapping(*folders):
        return lambda: nn.ModuleList(transformers.AutoModel.from_pretrained(x) for x in folders)

    for folder in ("one", "two", "none"):
        built().save_pretrained(folder)
    built("ViTForImageClassification").save_pretrained("image")
    for folder in ("one", "two", "image"):
        Path(folder, "tokenizer.json").touch()
    one = str(Path("one").resolve())
    assert open_model(wrapping("image", "one", "one")).tokenizer == open_model(wrapping("one")()).tokenizer == one
    assert open_model(wrapping("one", "two")).tokenizer is open_model(wrapping("none")).tokenizer is None
