"""A LoRA run stores its frozen base once, and its adapter loads in peft as it was trained."""

import shutil
from functools import partial

import peft
import pytest

import dscc
from dscc.runtime.spec.errors import DsccError
from tests.runtime.checkpoint.test_checkpoint import assert_equal_tensors
from tests.runtime.checkpoint.test_export import BATCHES, loss_of
from tests.runtime.checkpoint.test_export_function import compile_and_step, llama, on_a_rank
from tests.support.harness import VOCAB, compiled, noisy, run_ranks, sgd_config, share

LORA = {"r": 1, "target_modules": ["q_proj"], "init_lora_weights": False}
wide = partial(llama, hidden_size=64, intermediate_size=128)


def frozen_files(folder):
    """What changes when one is written again."""
    return {file.name: (file.stat().st_ino, file.stat().st_mtime_ns) for file in (folder / "frozen-weights").iterdir()}


def tensor_bytes(folder):
    return sum(file.stat().st_size for file in folder.glob("*.safetensors"))


def save_twice(folder):
    engine, stored = dscc.initialize(compiled(wide, "tp1", lora=LORA), config=sgd_config()), []
    for batch in BATCHES[:2]:
        engine.train_batch(share(engine, batch))
        engine.save_checkpoint(folder / "all")
        engine.save_checkpoint(folder / "last", keep=1)
        stored.append([frozen_files(folder / run) for run in ("all", "last")])
    return stored, engine.full_state_dict(), engine.train_batch(share(engine, BATCHES[2])).item()


def resume(folder):
    program = compiled(wide, "tp2", lora=LORA)
    engine = dscc.initialize(program, config=sgd_config(), seed=1)  # Its own base is another one.
    with pytest.raises(DsccError, match=r"(?s)has its frozen weights in.*copy the folder frozen-weights"):
        engine.load_checkpoint(folder / "copy")
    engine.load_checkpoint(folder / "last")
    state, loss = engine.full_state_dict(), engine.train_batch(share(engine, BATCHES[2])).item()
    engine.save_checkpoint(folder / "last", keep=1)
    return state, loss


def test_the_frozen_base_is_stored_once_for_all_steps_and_plans(tmp_path):
    (first, second), state, loss = on_a_rank(save_twice, tmp_path)
    assert first == second
    base = sum(x.nbytes for name, x in state.items() if "lora_" not in name)
    for run, steps in (("all", ["step-1", "step-2"]), ("last", ["step-2"])):
        assert sorted(step.name for step in (tmp_path / run).glob("step-*")) == steps
        assert base < tensor_bytes(tmp_path / run / "frozen-weights") < 1.1 * base
        assert all(0 < tensor_bytes(tmp_path / run / step) < base / 20 for step in steps)

    shutil.copytree(tmp_path / "all" / "step-2", tmp_path / "copy" / "step-2")
    loaded, next_loss = run_ranks(partial(resume, tmp_path), 2)[0]
    assert_equal_tensors(loaded, state)
    assert next_loss == pytest.approx(loss, rel=1e-5)
    assert frozen_files(tmp_path / "last") == first[1]
    assert [step.name for step in (tmp_path / "last").glob("step-*")] == ["step-3"]


def resized(folder):
    """Its new rows are drawn anew at each call."""
    model = type(llama()).from_pretrained(folder)
    model.resize_token_embeddings(VOCAB, mean_resizing=False)
    return model


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_loads_onto_a_freshly_resized_base(tmp_path):
    small = noisy(llama)
    small.resize_token_embeddings(VOCAB - 5)
    small.save_pretrained(tmp_path / "base")
    build = partial(resized, tmp_path / "base")
    loss = on_a_rank(compile_and_step, build, tmp_path, lora=LORA)
    assert loss_of(peft.PeftModel.from_pretrained(build(), tmp_path / "out")) == pytest.approx(loss, rel=1e-5)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_on_a_tied_embedding_is_refused_and_saving_the_embedding_works(tmp_path):
    base = noisy(partial(llama, tie_word_embeddings=True))
    base.save_pretrained(tmp_path / "base")
    start, tying = base.lm_head.weight.detach().clone(), LORA | {"ensure_weight_tying": True}
    with pytest.raises(DsccError, match=r"(?s)with ensure_weight_tying.*modules_to_save"):
        dscc.create_schedule(tmp_path / "base", lora=tying | {"target_modules": ["q_proj", "embed_tokens"]})
    loss = on_a_rank(compile_and_step, tmp_path / "base", tmp_path, lora=tying | {"modules_to_save": ["embed_tokens"]})
    loaded = peft.PeftModel.from_pretrained(base, tmp_path / "out")
    assert loss_of(loaded) == pytest.approx(loss, rel=1e-5)
    embedding, head = loaded.get_input_embeddings().weight, loaded.get_output_embeddings().weight
    assert embedding.equal(head) and not embedding.equal(start)
