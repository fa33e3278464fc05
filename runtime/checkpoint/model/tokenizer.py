"""The files of a model's tokenizer and processor, from a folder or from one commit on the hub."""

import json
import tempfile
import threading
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from dscc.runtime.spec.errors import DsccError
from dscc.runtime.system.hub import Repo

_CONFIG = "tokenizer_config.json"
_PROCESSOR = ("*processor_config.json", "*processing_*.py", "feature_extraction_*.py")
_TOKENIZER = (
    *("tokenizer*", "vocab*", "merges.txt", "*.model", "*.spm", "*.tiktoken", "bpe.codes", "added_tokens.json"),
    *("normalizer.json", "tekken.json", "special_tokens_map.json", "tokenization_*.py", "chat_template.*"),
)
_TEMPLATES = "additional_chat_templates/*.jinja"


def tokenizer_files(repo: Repo, *, processor_only: bool = False) -> dict[str, bytes]:
    """All that `save_pretrained` would write, and any other such files. The repository's own bytes come first."""
    patterns = _PROCESSOR if processor_only else (*_PROCESSOR, *_TOKENIZER, _TEMPLATES)
    folder = local_folder(repo, patterns)
    names = {file.relative_to(folder).as_posix() for x in patterns for file in folder.glob(x) if file.is_file()}
    saved: dict[str, bytes] = {}
    if not processor_only and any(fnmatch(name, x) for name in names for x in _TOKENIZER):
        saved |= _saved_by("AutoTokenizer", repo)
    if not processor_only and any(fnmatch(name, _PROCESSOR[0]) for name in names):
        saved = _saved_by("AutoProcessor", repo) | saved
    files = saved | {name: (folder / name).read_bytes() for name in {*names, *saved} if (folder / name).is_file()}
    if _CONFIG in saved:
        files[_CONFIG] = _naming_class(files[_CONFIG], json.loads(saved[_CONFIG])["tokenizer_class"])
    return files


def with_template(files: dict[str, bytes], source: str | None) -> dict[str, bytes]:
    """A tokenizer's files with this as their only chat template. Its own file counts before the config's entry."""
    if source is None:
        return files
    kept = {name: x for name, x in files.items() if not (fnmatch(name, "chat_template.*") or fnmatch(name, _TEMPLATES))}
    return kept | {"chat_template.jinja": source.encode()}


def local_folder(repo: Repo, patterns: tuple[str, ...]) -> Path:
    """A folder with those of the repository's files that match."""
    if Path(repo.name).is_dir():
        return Path(repo.name)
    if Path(repo.name).is_absolute():
        raise DsccError(f"there is no folder {repo.name}", "put it back; an empty one stands for no tokenizer")
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class Silent(tqdm):
        _lock = threading.RLock()  # Its own would be a semaphore, which a rank's exit leaves behind with a warning.

        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"disable": True})

    try:
        folder = snapshot_download(repo.name, revision=repo.revision, allow_patterns=[*patterns], tqdm_class=Silent)
    except Exception as error:  # The hub's client and its HTTP library each have classes of their own.
        raise DsccError(
            f"cannot fetch {repo}: {str(error).strip().partition(chr(10))[0]}",
            "try again where the hub can be reached, or where its cache has that repository",
        ) from error
    return Path(folder)


def _saved_by(auto_class: str, repo: Repo) -> dict[str, bytes]:
    """Nothing for one that needs a missing package or code of its own. A run has not loaded that either."""
    import transformers

    with tempfile.TemporaryDirectory() as name, suppress(Exception):  # Each tokenizer library has its own errors.
        kind = getattr(transformers, auto_class)
        kind.from_pretrained(repo.name, revision=repo.revision, trust_remote_code=False).save_pretrained(name)
        files = filter(Path.is_file, Path(name).rglob("*"))
        return {file.relative_to(name).as_posix(): file.read_bytes() for file in files}
    return {}


def _naming_class(config: bytes, class_name: str) -> bytes:
    """The class may have been chosen by a model's config that the export does not have."""
    fields = json.loads(config)
    if fields.get("tokenizer_class") == class_name:
        return config
    return json.dumps(fields | {"tokenizer_class": class_name}, indent=2).encode()
