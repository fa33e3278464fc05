"""What all tests share: the device, no network, and one fork server that has done the slow imports."""

import gc
import os
from contextlib import nullcontext

import pytest

from tests.support.devices import DEVICES, ranks_on, why_unavailable
from tests.support.paths import TESTS
from tests.support.quick import quick_tests

os.environ |= {"HF_HUB_OFFLINE": "1", "TRANSFORMERS_VERBOSITY": "error"}
# The models are so small that more threads only wait for each other, and they spin while they wait.
os.environ["OMP_NUM_THREADS"] = "1"


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="run each file's first test, and those marked quick")
    parser.addoption("--refresh-goldens", action="store_true", help="rewrite tests/golden from what dscc makes now")
    parser.addoption("--random-models", type=int, default=12, metavar="N", help="how many the grammar's test draws")
    parser.addoption("--device", choices=DEVICES, default="cpu", help="where the tests' ranks run")
    parser.addoption("--gpus", type=int, metavar="N", help="use at most N GPUs; more ranks than that share them")


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "cuda(gpus=None): its ranks run on the GPUs with --device cuda, and else on the stand-in"
    )
    config.addinivalue_line("markers", "quick: it takes next to no time, so --quick runs it")
    config.addinivalue_line("markers", "slow: it takes 10 s or more, so --quick takes its file's next test instead")
    chosen, gpus = config.getoption("device"), config.getoption("gpus")
    if gpus is not None and (gpus < 1 or chosen == "cpu"):
        raise pytest.UsageError("--gpus takes 1 or more, and needs --device cuda or --device standin")
    if chosen == "cuda":
        os.environ["NVIDIA_TF32_OVERRIDE"] = "0"  # cuDNN would round fp32 to 10 bits, far beyond the tolerances.
    else:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if chosen != "cpu" and (reason := why_unavailable(chosen)):
        raise pytest.UsageError(f"--device {chosen}: {reason}")


@pytest.hookimpl(trylast=True)  # After -k and -m have chosen.
def pytest_collection_modifyitems(config, items):
    if config.getoption("quick"):
        chosen = quick_tests(items)
        config.hook.pytest_deselected(items=[*set(items).difference(chosen)])
        items[:] = chosen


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
    import tests.support.verified_passes  # noqa: F401

    # The first launch decides what the server imports, so in a run of several files the longer list must come first.
    if len({item.path for item in request.session.items}) > 1:
        request.getfixturevalue("ranks")


@pytest.fixture(scope="module", autouse=True)
def _frozen_heap():
    """Keeps the libraries and the shared traces out of each garbage collection, which would take a second on them."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _shared_traces(request):
    """A test traces afresh if it is about the tracer, or may patch what the tracer runs."""
    from tests.support.shared_traces import sharing

    is_afresh = request.path.is_relative_to(TESTS / "compiler") or "monkeypatch" in request.fixturenames
    with nullcontext() if is_afresh else sharing():
        yield


@pytest.fixture
def standin(device):
    """For a test of what only the stand-in can count."""
    if device != "standin":
        pytest.skip("it needs the stand-in")
