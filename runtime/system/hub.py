"""A repository on the Hugging Face hub, or a folder in its place."""

import os
from dataclasses import dataclass
from typing import Self


@dataclass(frozen=True)
class Repo:
    """A repository on the hub, or a local folder. As text it is `NAME`, `NAME@REVISION` or the folder's path."""

    name: str
    revision: str | None = None

    @classmethod
    def parse(cls, text: str) -> Self:
        """A path that exists is taken whole, even with an `@` in it."""
        name, _, revision = text.partition("@")
        return cls(text) if os.path.exists(text) else cls(name, revision or None)

    def __str__(self) -> str:
        return f"{self.name}@{self.revision}" if self.revision else self.name
