"""What all tests share: the device, no network, and one fork server that has done the slow imports."""

import os

import pytest

from tests.devices import DEVICES, ranks_on

os.environ |= {"HF_HUB_OFFLINE": "1", "TRANSFORMERS_VERBOSITY": "error"}


def pytest_addoption(parser):
    parser.addoption("--refresh-goldens", action="store_true", help="rewrite tests/golden from what dscc makes now")
    parser.addoption("--device", choices=DEVICES, default="cpu", help="where the tests' ranks run")


def pytest_configure(config):
    config.addinivalue_line("markers", "cuda: its ranks run on the GPUs with --device cuda, and else on the stand-in")
    if config.getoption("device") != "cuda":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.fixture(autouse=True)
def device(request):
    """Which of `DEVICES` this test's ranks run on."""
    chosen = request.config.getoption("device")
    if chosen == "cpu" and request.node.get_closest_marker("cuda"):
        chosen = "standin"
    with ranks_on(chosen):
        yield chosen


@pytest.fixture(scope="session")
def ranks():
    """Starts the fork server with the tests' imports, for a test whose launch is dscc's own."""
    from dscc.runtime.launch import warm_up
    from tests.harness import PRELOAD

    warm_up(PRELOAD)


@pytest.fixture(scope="session", autouse=True)
def _before_any_test(request):
    import torch

    # The models are so small that more threads only wait for each other.
    torch.set_num_threads(1)
    # The first launch decides what the server imports, so in a run of several files the longer list must come first.
    if len({item.path for item in request.session.items}) > 1:
        request.getfixturevalue("ranks")


@pytest.fixture
def standin(device):
    """For a test of what only the stand-in can count."""
    if device != "standin":
        pytest.skip("it needs the stand-in")
