"""What holds for each `from_pretrained` of one model, be it dscc's call or one in the user's builder."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from dscc.compiler.commits import Commits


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

        from dscc.compiler.quantised import dequantising

        load = vars(PreTrainedModel)["from_pretrained"].__func__

        def without_kernels(*args: Any, **kwargs: Any) -> Any:
            return load(*args, **{"use_kernels": False} | kwargs)

        with (
            patch.object(PreTrainedModel, "from_pretrained", classmethod(without_kernels)),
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
        from dscc.compiler.coverage import checking_coverage

        with self.pinned(), checking_coverage(announce=announce):
            yield
