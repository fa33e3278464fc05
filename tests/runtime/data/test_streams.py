"""Large and endless data is tokenised as it is needed. Tokenising ahead runs on all cores, and outlasts a kill."""

import json
import pickle
import random
import shutil
import subprocess
import sys
import time
import tracemalloc
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from dscc.commands.feed import own_data
from dscc.runtime.data.encoding.cache import PROGRESS, cache_folder
from dscc.runtime.data.encoding.encode import Encoder
from dscc.runtime.data.reading.records import find
from dscc.runtime.data.store import segments, spool, stream, workers
from dscc.runtime.data.store.corpus import Corpus
from dscc.runtime.spec.errors import DsccError
from tests.runtime.data.test_chat import PLAIN, save_tokenizer
from tests.runtime.data.test_data import CAUSAL, SHIFTED, X, in_a_folder, lines, opened, write  # noqa: F401
from tests.runtime.data.test_data_defaults import hub, tiny_with  # noqa: F401
from tests.runtime.data.test_token_files import array

# ruff: noqa: F811

LENGTH, LONG = 1024, replace(CAUSAL, max_length=None)
SHARDS, ROWS = 3, 1500


@pytest.fixture(autouse=True)
def _little_is_large(monkeypatch):
    monkeypatch.setattr(stream, "LARGE_BYTES", 2**20)
    monkeypatch.setattr(stream, "_LARGE_UNMEASURED", 2**20)


def corpus(folder="web", rows=ROWS):
    """Each document fills a row, and starts with its number."""
    for shard in range(SHARDS):
        texts = (f"{shard * rows + row:<{LENGTH - 1}}" for row in range(rows))
        lines(*({"text": text} for text in texts), name=f"{folder}/train-{shard}.jsonl")
    return folder


def numbers(batches, position, count):
    return [int(bytes(row[:8])) for row in batches.take(position, count)["input_ids"][:, :8].tolist()]


def tokens_in_the_cache():
    return sum(file.stat().st_size for file in cache_folder().glob("*/ids")) // 4


def test_a_large_corpus_starts_at_once_and_has_each_row_once_an_epoch():
    data, count = opened(corpus(), LONG, LENGTH), SHARDS * ROWS
    batches = replace(data.batches, held_out=20)
    before = batches.order.checksum(0, 20)
    assert data.is_stream and tokens_in_the_cache() < 2**20
    held = batches.held_out_share(dp_rank=0, dp_size=1, rows=20)
    held = [int(bytes(row[:8])) for row in next(held)["input_ids"].tolist()]
    first, second = numbers(batches, 0, count - 20), numbers(batches, count - 20, count - 20)
    assert sorted(first + held) == sorted(second + held) == list(range(count))
    assert {number // ROWS for number in first[1024:1124]} == {0, 1, 2} and first[:200] != sorted(first[:200])
    assert batches.order.epoch_rows(20) == count - 20 and batches.order.checksum(0, 20) == before

    # As after a resume on another machine, with a rank that has been sent the data.
    checksum = batches.order.checksum(3000, 20)
    del data, batches
    shutil.rmtree(cache_folder())
    again = replace(opened("web", LONG, LENGTH).batches, held_out=20)
    assert again.order.checksum(3000, 20) == checksum
    assert numbers(pickle.loads(pickle.dumps(again)), 3000, 2000) == (first + second)[3000:5000]
    assert numbers(replace(again, seed=1), 0, 50) != first[:50]


def test_a_bad_row_is_met_in_its_turn_and_mending_it_keeps_the_runs_place():
    file = Path(corpus(rows=3000), "train-0.jsonl")
    good = file.read_text()
    file.write_text(good[:-9])
    batches = opened(str(file), LONG, LENGTH).batches
    rows, checksum = numbers(batches, 2040, 8), batches.order.checksum(1000, 0)
    with pytest.raises(DsccError, match=r"line 3000 of web/train-0\.jsonl is not JSON"):
        batches.take(2048, 8)
    file.write_text(good)
    mended = opened(str(file), LONG, LENGTH).batches
    assert (mended.rows.identity, mended.order.checksum(1000, 0)) == (batches.rows.identity, checksum)
    assert mended.order.checksum(3000, 0) and numbers(mended, 2040, 8) == rows
    file.write_text(good.replace('"900 ', '"901 '))
    assert opened(str(file), LONG, LENGTH).batches.order.checksum(1000, 0) != checksum


def test_a_hub_data_set_streams_and_mixes(hub):
    hub["main"] = corpus("a" * 40)
    data = opened(("owner/set", array("a.npy", [ord("7"), *b" " * (LENGTH - 1)] * 2)), LONG, LENGTH, mix=(3, 1))
    batches = data.batches
    batches.order.checksum(1024, 0)
    assert data.is_stream and tokens_in_the_cache() < SHARDS * ROWS * LENGTH
    assert batches.order.epochs(8, 0) == {"set": None, "a.npy": 1}
    batches.order.checksum(6000, 0)
    assert sorted(numbers(batches, 0, 6000)) == sorted([*range(SHARDS * ROWS), *[7] * 1500])


def test_what_needs_all_rows_is_tokenised_ahead():
    lines(*({"input_ids": [1] * 600, "labels": [1] * 600} for _ in range(400)))
    corpus(rows=400)
    for data in (opened("data.jsonl"), opened(("web", "data.jsonl"), mix=(1, 1)), opened("web", stream=False)):
        assert not data.is_stream and data.batches.order.epoch_rows(0) == data.batches.rows.count


@pytest.mark.parametrize("format", [LONG, SHIFTED])
def test_a_packed_stream_has_the_pieces_that_packing_all_of_it_gives(format):
    rng = random.Random(0)
    lines(*({"text": f"{number}".ljust(rng.randrange(1500))} for number in range(1500)))
    pieces, counts = [], []
    for streams in (None, False):
        data = opened("data.jsonl", format, LENGTH, pack=True, stream=streams)
        batches, rows = data.batches, data.batches.rows
        batches.checksums(10**4)
        members = [rows.members([batches.order.trained(x, 0, [0])]) for x in range(batches.epoch_rows)]
        assert data.is_stream == (streams is None) and max(sum(map(rows.padded.size, x)) for x in members) == LENGTH
        pieces.append(sorted(np.hstack(rows.padded.examples.example(x)).tobytes() for row in members for x in row))
        counts.append(len(members))
    assert pieces[0] == pieces[1] and counts[0] < 1.02 * counts[1]


ENDLESS = """
import itertools, random

def dataset():
    ids = [0] * 8
    for number in itertools.count():
        ids[:] = [int(digit) for digit in f"{number:06}"] + [random.randrange(23), 22 if number < 2000 else LATE]
        yield ROW(ids)
"""


def endless(row="{'input_ids': ids * 32}", late=22):
    return tiny_with(f"{ENDLESS}\nLATE = {late}\nROW = lambda ids: {row}")


def test_an_endless_data_set_takes_no_more_memory_as_it_goes_and_leaves_no_stale_rows():
    batches = own_data(endless(), 8, 0, usual_length=8).batches
    tracemalloc.start()
    rows = batches.take(70_000, 4)["input_ids"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**20 and all(2048 <= int("".join(map(str, row[:6]))) < 4096 for row in rows.tolist())
    (producer,) = (child for child in psutil.Process().children() if "serve()" in " ".join(child.cmdline()))
    del batches
    assert not producer.is_running()
    changed = own_data(endless(late=21), 8, 0, usual_length=8).batches
    changed.order.checksum(70_000, 0)
    again = changed.take(70_000, 4)["input_ids"]
    assert torch.equal(again[:, :7], rows[:, :7]) and again[:, 7].tolist() == [21] * 4


def test_endless_examples_keep_their_labels_and_cannot_be_counted():
    program = endless("{'input_ids': ids, 'loss_mask': [0] * 7 + [ids[5] % 2], 'filler': ' ' * 500}")
    data = own_data(program, None, 0, usual_length=8)
    data.batches.order.checksum(0, 0)
    batch = data.batches.take(0, 16)
    assert data.length == 16 and "above 16 tokens is cut" in data.notes[-1]
    assert batch["labels"].tolist() == [[X] * 6 + [22]] * 16 and (batch["input_ids"][:, 5] % 2).all()
    with pytest.raises(DsccError, match="may be endless"):
        own_data(program, 8, 0, usual_length=8, needs_count=True)


@pytest.mark.parametrize("end", [None, 7])
def test_tensors_that_can_only_be_iterated_come_in_their_order(end):
    rows = f"torch.tensor([n % 23, torch.randint(23, ()), 3]) for n in itertools.islice(itertools.count(), {end})"
    program = tiny_with(f"import itertools\ndef dataset():\n    return ((x[:-1], x[1:]) for x in ({rows}))")
    batches = replace(own_data(program, None, 0, usual_length=8).batches, held_out=2)
    state, rows = torch.get_rng_state(), batches.take(0, 12)["input_ids"]
    assert rows[:, 0].tolist() == ([*range(2, 14)] if end is None else [2, 3, 4, 5, 6, 2, 3, 4, 5, 6, 2, 3])
    assert next(batches.held_out_share(dp_rank=0, dp_size=1, rows=2))["input_ids"][:, 0].tolist() == [0, 1]
    assert torch.equal(pickle.loads(pickle.dumps(batches)).take(9, 3)["input_ids"], rows[9:])
    assert rows[:, 1].unique().numel() > 2 and torch.equal(torch.get_rng_state(), state)


def test_a_data_loader_is_not_taken_for_an_iterator_of_rows():
    program = tiny_with("def dataset():\n    return torch.utils.data.DataLoader([(torch.arange(4),) * 2] * 4, 2)")
    with pytest.raises(DsccError, match="return its dataset"):
        own_data(program, None, 0, usual_length=8)


KILLED = """
import os, signal
from dscc.runtime.data.encoding.encode import Encoder
from dscc.runtime.data.reading.records import find
from dscc.runtime.data.store.corpus import Corpus
from dscc.runtime.data.store.spool import Spool

record = Spool._recorded
Spool._recorded = lambda self, x: os.kill(os.getpid(), signal.SIGKILL) if x.counts["marks"] > 7 else record(self, x)
Corpus.of(find("web"), Encoder("bytes", 300))
"""


def test_tokenising_goes_on_after_a_kill_and_says_how_far_it_is(monkeypatch, capsys):
    corpus()
    assert subprocess.run([sys.executable, "-c", KILLED], timeout=100).returncode == -9
    (progress,) = cache_folder().glob(f"*/{PROGRESS}")
    done = json.loads(progress.read_text())["tally"]["rows"]
    rows, encode = [], Encoder.encode
    monkeypatch.setattr(Encoder, "encode", lambda self, some, *more: rows.extend(some) or encode(self, some, *more))
    monkeypatch.setattr(spool, "_SECONDS_TO_FIRST_LINE", 0)
    resumed = Corpus.of(find("web"), Encoder("bytes", 300))
    assert ROWS < done == SHARDS * ROWS - len(rows)
    first, second, *_ = capsys.readouterr().err.splitlines()
    assert f"going on after {done * LENGTH:,} tokens" in first and second.endswith("a second, about 45%")
    files = {name: (resumed.folder / name).read_bytes() for name in ("ids", "ends")}
    shutil.rmtree(cache_folder())
    assert Corpus.of(find("web"), Encoder("bytes", 300)) == resumed
    assert files == {name: (resumed.folder / name).read_bytes() for name in files}


@pytest.mark.slow
def test_workers_give_the_tokens_of_one_process(monkeypatch):
    save_tokenizer(PLAIN)
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    rows = [{"messages": turns, "id": 1}] * 30 + [{"prompt": f"{n} is", "completion": " odd"} for n in range(30)]
    source, encoder = find(lines(*rows)), Encoder("tokenizer", 1000)
    monkeypatch.setattr(segments, "_SIZE", 100)
    alone = Corpus.of(source, encoder)
    shutil.rmtree(cache_folder())

    class Ready(workers.ProcessPoolExecutor):
        def submit(self, job, *arguments):
            future = super().submit(job, *arguments)
            while not future.done():
                time.sleep(0.01)
            futures.append(future)
            return future

    futures = []
    for name, value in (("_SECONDS_ALONE", 0), ("_worker_count", lambda: 2), ("ProcessPoolExecutor", Ready)):
        monkeypatch.setattr(workers, name, value)
    assert Corpus.of(source, encoder) == alone
    assert sum(future.exception() is None for future in futures) > 12
