"""What all tests share: the device, no network, and one fork server that has done the slow imports."""

import os

import pytest

from tests.support.devices import DEVICES, ranks_on, why_unavailable

os.environ |= {"HF_HUB_OFFLINE": "1", "TRANSFORMERS_VERBOSITY": "error"}


def pytest_addoption(parser):
    parser.addoption("--refresh-goldens", action="store_true", help="rewrite tests/golden from what dscc makes now")
    parser.addoption("--random-models", type=int, default=12, metavar="N", help="how many the grammar's test draws")
    parser.addoption("--device", choices=DEVICES, default="cpu", help="where the tests' ranks run")
    parser.addoption("--gpus", type=int, metavar="N", help="use at most N GPUs; more ranks than that share them")


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "cuda(gpus=None): its ranks run on the GPUs with --device cuda, and else on the stand-in"
    )
    chosen, gpus = config.getoption("device"), config.getoption("gpus")
    if gpus is not None and (gpus < 1 or chosen == "cpu"):
        raise pytest.UsageError("--gpus takes 1 or more, and needs --device cuda or --device standin")
    if chosen == "cuda":
        os.environ["NVIDIA_TF32_OVERRIDE"] = "0"  # cuDNN would round fp32 to 10 bits, far beyond the tolerances.
    else:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if chosen != "cpu" and (reason := why_unavailable(chosen)):
        raise pytest.UsageError(f"--device {chosen}: {reason}")


def device_of(node):
    chosen = node.config.getoption("device")
    return "standin" if chosen == "cpu" and node.get_closest_marker("cuda") else chosen


def _placing_ranks(request):
    """The body of a fixture under which ranks run on the device of its session, module or test."""
    from tests.support.harness import PRELOAD

    chosen, marker = device_of(request.node), request.node.get_closest_marker("cuda")
    if reason := why_unavailable(chosen):
        pytest.skip(reason)
    gpus = (marker and marker.kwargs.get("gpus")) or request.config.getoption("gpus")
    with ranks_on(chosen, PRELOAD, gpus):
        yield chosen


@pytest.fixture(scope="session", autouse=True)
def _session_device(request):
    yield from _placing_ranks(request)


@pytest.fixture(scope="module", autouse=True)
def _module_device(request):
    yield from _placing_ranks(request)


@pytest.fixture(autouse=True)
def device(request):
    """Which of `DEVICES` this test's ranks run on."""
    yield from _placing_ranks(request)


@pytest.fixture(scope="session")
def ranks(request):
    """Starts the CPU's fork server with the tests' imports, for a test whose launch is dscc's own."""
    from dscc.runtime.launch.local import warm_up
    from tests.support.harness import PRELOAD

    if any(device_of(item) == "cpu" for item in request.session.items):
        warm_up(PRELOAD)


@pytest.fixture(scope="session", autouse=True)
def _before_any_test(request):
    import torch

    import tests.support.verified_passes  # noqa: F401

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
