"""What holds for each `from_pretrained` of one model, be it dscc's call or one in the user's builder."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

from dscc.compiler.loading.commits import Commits
from dscc.runtime.spec.errors import DsccError
from dscc.runtime.system.patches import patched


class Loading:
    def __init__(self, commits: Mapping[str, str]) -> None:
        self.commits = Commits(commits)

    @contextmanager
    def pinned(self) -> Iterator[None]:
        """Each repository is read at one commit, no kernels come from the hub, and quantised values are restored."""
        if "transformers" not in sys.modules:
            yield
            return
        from transformers import PreTrainedModel

        from dscc.compiler.loading.quantised import dequantising

        load = PreTrainedModel.from_pretrained.__func__  # type: ignore[attr-defined]

        def without_kernels(*args: Any, **kwargs: Any) -> Any:
            return load(*args, **{"use_kernels": False} | kwargs)

        with (
            patched(PreTrainedModel, "from_pretrained", classmethod(without_kernels)),
            _no_hub_kernels(),
            self.commits.pinning(),
            dequantising(),
        ):
            yield

    @contextmanager
    def checked(self, *, announce: bool = False) -> Iterator[None]:
        """As `pinned`, and stored weights must fit their model. With `announce`, the user hears what starts fresh."""
        if "transformers" not in sys.modules:
            yield
            return
        from dscc.compiler.loading.coverage import checking_coverage

        with self.pinned(), checking_coverage(announce=announce):
            yield


@contextmanager
def _no_hub_kernels() -> Iterator[None]:
    """A config can name one for attention, and some models fetch one when they are imported or built."""
    from transformers.integrations import hub_kernels

    def refuse(repo_id: str, *_: Any, **__: Any) -> NoReturn:
        raise DsccError(
            f"the model asks for the kernel {repo_id}, and dscc runs no code from the hub",
            'set its attn_implementation to "sdpa" or "eager"',
        )

    with ExitStack() as patches:
        if kernels := sys.modules.get("kernels"):  # transformers has imported it, if it is installed.
            patches.enter_context(patched(kernels, "get_kernel", refuse))
            if hasattr(hub_kernels, "get_kernel_hub"):
                patches.enter_context(patched(hub_kernels, "get_kernel_hub", refuse))
        yield
