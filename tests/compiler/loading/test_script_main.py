"""What a script's main() does to its model, and hooks of any spelling, are never dropped in silence."""

from dataclasses import replace

import pytest
import torch

from dscc.compiler.loading.source import open_model
from dscc.runtime.spec.errors import DsccError

pytestmark = pytest.mark.quick

NET = """
import functools, os, torch
from functools import partial
from torch import nn

CFG, SCALE = {"dropout": 0.1, "lr": 1}, 1

def rate():
    return CFG["dropout"] * SCALE

class Net(nn.Module):
    def __init__(self, dropout=None):
        super().__init__()
        self.linear, self.d = nn.Linear(2, 2), nn.Dropout(rate() if dropout is None else dropout)
"""
BUILDER = "def build_model(dropout=0.1): return Net(dropout)"
MAKE = "def make():\n    model = Net()\n    return model"
PAIR = "def setup():\n    model = Net()\n    return 1, model"
FIT = "net(1).backward()"


@pytest.fixture
def file(tmp_path):
    def write(top, main="pass", start="if __name__ == '__main__':\n    main()"):
        body = "".join(f"    {line}\n" for line in main.split("; "))
        (tmp_path / "net.py").write_text(f"{NET}{top}\ndef main():\n{body}{start}\n")
        return tmp_path / "net.py"

    return write


@pytest.mark.parametrize(
    ("top", "main"),
    [
        (BUILDER, f"net = build_model(dropout=0.0); {FIT}"),
        (BUILDER, "net = build_model(0.0).to('cpu'); for _ in range(2):;     loss = net(1);     loss.backward()"),
        (BUILDER, f"net = build_model(); net.d.p = 0.0; {FIT}"),
        (BUILDER, "Trainer(model_init=partial(build_model, 0.0)).train()"),
        (BUILDER, "engine, *_ = initialize(model=build_model(0.0)); engine.train_batch()"),
        (f"{BUILDER}\ndef make(): return build_model(0.0)", f"net = make(); {FIT}"),
        (f"{BUILDER}\nnet = build_model(0.0)", FIT),
        ("def build_model(): return Net()", f"CFG['dropout'] = 0.0; net = build_model(); {FIT}"),
        (MAKE, f"net = make(); net.d.p = 0.0; {FIT}"),
        (f"{MAKE}\ndef outer(): return make()", f"net = outer(); net.d.p = 0.0; {FIT}"),
        (PAIR, f"_, net = setup(); net.d.p = 0.0; {FIT}"),
        (f"def fit(rate, net):\n    net.d.p = 0.0\n    {FIT}", "fit(1, Net())"),
        (f"def fit(rate, net):\n    net.d.p = 0.0\n    {FIT}", "model = Net(); fit(1, net=model)"),
        ("", f"model = Net(); net = model; net.d.p = 0.0; {FIT}"),
        ("", f"if True:;     net = Net();     net.d.p = 0.0; {FIT}"),
        ("", f"CFG['dropout'] = 0.0; net = Net(); {FIT}"),
        ("", f"CFG.update(dropout=0.0); net = Net(); {FIT}"),
        ("", f"cfg = CFG; cfg['dropout'] = 0.0; net = Net(); {FIT}"),
        ("def tune(cfg): cfg['dropout'] = 0.0", f"tune(CFG); net = Net(); {FIT}"),
        ("", f"global SCALE; SCALE = 0; net = Net(); {FIT}"),
        ("", f"globals()['SCALE'] = 0; net = Net(); {FIT}"),
        ("", f"nn.Dropout = nn.Identity; net = Net(); {FIT}"),
        ("", "make = partial(Net, dropout=0.0); Trainer(model=make()).train()"),
        ("make = partial(Net, dropout=0.0)", "print(Net()); Trainer(model=make()).train()"),
        ("", "Trainer(model=globals()['Net'](0.0)).train()"),
    ],
)
def test_a_main_that_trains_another_model_is_asked_for_a_builder(file, top, main):
    with pytest.raises(DsccError, match=r"(?s)net\.py:\d+ .*define build_model\(\)"):
        open_model(file(top, main))


def test_so_is_one_without_a_guard(file):
    with pytest.raises(DsccError, match=r"changes CFG\['dropout'\], which the model reads"):
        open_model(file("", f"CFG['dropout'] = 0.0; net = Net(); {FIT}", "main()"))


@pytest.mark.parametrize(
    ("top", "main"),
    [
        (BUILDER, "net = build_model(dropout=0.5); net.d.p = 0.0; print(net(1))"),
        (BUILDER, f"net = build_model(0.5); print(net(1)); net = build_model(); {FIT}"),
        (BUILDER, f"CFG['dropout'] = 0.0; net = Net(0.1); {FIT}"),
        (BUILDER, "Trainer(model_init=build_model).train()"),
        (MAKE, f"net: Net = make().to('cpu'); assert isinstance(net, Net); {FIT}; net.d.p = 0.0; return net"),
        (PAIR, f"n, net = setup(); n += 1; {FIT}"),
        (f"def fit(net):\n    net.train()\n    {FIT}", "model = Net(); fit(model)"),
        ("", f"CFG['lr'] = SCALE = 2; torch.backends.cudnn.benchmark = True; os.environ['A'] = ''; net = Net(); {FIT}"),
    ],
)
def test_a_main_that_trains_the_same_model_or_none_is_no_obstacle(file, top, main):
    assert open_model(file(top, main)).module.d.p == 0.1


def test_the_ways_out_give_the_scripts_model_or_the_builders(file):
    path = file(BUILDER, f"net = build_model(dropout=0.0); {FIT}")
    assert open_model(path, {"dropout": 0.0}).module.d.p == 0.0
    assert open_model(f"{path}:build_model").module.d.p == 0.1


HOOKS = """
def make(named, lr): return torch.optim.SGD([x for _, x in named], lr=lr)
class Loss:
    def __call__(self, output, batch): return 7
optimizer, loss = partial(make, lr=0.5), Loss()
scheduler = partial(torch.optim.lr_scheduler.StepLR, step_size=1)
@functools.cache
def dataset(): return ["hello"]
"""


def test_any_callable_is_a_hook(file):
    source = open_model(file(HOOKS))
    optimizer = source.optimizer(source.materialize(0).named_parameters())
    assert optimizer.defaults["lr"] == 0.5 and isinstance(source.scheduler(optimizer), torch.optim.lr_scheduler.StepLR)
    assert source.dataset() == ["hello"] and source.loss(None, None) == 7


def test_so_it_is_in_a_script(file):
    top = "scheduler = partial(torch.optim.lr_scheduler.StepLR, step_size=3)\nnet = Net()"
    assert open_model(file(top, start=FIT)).scheduler.keywords == {"step_size": 3}


def test_a_run_of_format_1_goes_on_without_the_hooks_that_it_never_had(file):
    path = file(HOOKS)
    source = open_model(path, recorded=replace(open_model(path).origin, derives=False))
    assert source.optimizer is source.scheduler is source.dataset is source.loss is None


@pytest.mark.parametrize(
    "hook", ["def dataset(split): pass", "scheduler = partial(torch.optim.lr_scheduler.StepLR, gamma=0.5)"]
)
def test_a_hook_that_lacks_an_argument_is_refused(file, hook):
    with pytest.raises(DsccError, match=r"(?s)of net.py takes other arguments.*net.py:15"):
        open_model(file(hook))
