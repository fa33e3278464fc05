"""The dtypes that a config and a program settle on: that of the model, and those of its gradients' sums."""

from collections.abc import Mapping
from typing import Any

from dscc.runtime.config.entries import show
from dscc.runtime.spec.errors import DsccError

_FLAGS = {"bfloat16": "bf16.enabled", "float16": "fp16.enabled"}
_ACCUMULATION, _COMMUNICATION = "data_types.grad_accum_dtype", "communication_data_type"
OTHER_DTYPE = "train in bf16 or fp32: give --dtype bf16 or --dtype fp32, or in Python give compile that dtype="
OTHER_FLAGS = "train in bf16 or fp32: in the config, set fp16.enabled to false, and for bf16 set bf16.enabled to true"
_SPELLINGS = {
    "float32": ("fp32", "float32", "float", "torch.float32"),
    "bfloat16": ("bf16", "bfloat16", "torch.bfloat16"),
    "float16": ("fp16", "float16", "half", "torch.float16"),
}


def with_dtype(entries: Mapping[str, Any], program: str) -> tuple[dict[str, Any], str]:
    """The entries with both flags written out, and the dtype to train in, for a program compiled in `program`."""
    enabled = [name for name, flag in _FLAGS.items() if entries.get(flag)]
    if len(enabled) > 1:
        raise DsccError("the DeepSpeed config enables both fp16 and bf16", "set fp16.enabled to false")
    turned_off = program in _FLAGS and entries.get(_FLAGS[program]) is False
    if enabled:
        dtype = enabled[0]
    elif turned_off:
        dtype = "float32"
    else:
        dtype = program
    if dtype not in _SPELLINGS:
        raise DsccError(
            f"the model is in {dtype}, and DeepSpeed does not train in it",
            f"{OTHER_DTYPE}; or train program.module() in a plain PyTorch loop",
        )
    if dtype == "float16" and not has_fp16():
        overriding = " in place of the model's bf16" if program == "bfloat16" else ""
        source = f"the DeepSpeed config enables fp16{overriding}" if enabled else "the model is in fp16"
        raise DsccError(
            f"{source}, which needs a GPU or a CPU with fp16 arithmetic, and this machine has neither",
            OTHER_FLAGS if enabled else OTHER_DTYPE,
        )
    _refuse_other_dtypes(entries, dtype)
    return {**entries, **{flag: dtype == name for name, flag in _FLAGS.items()}}, dtype


def with_sums(entries: Mapping[str, Any], dtype: str, *, micro_batches: int, dp: int) -> dict[str, Any]:
    """The entries with gradients summed in fp32, unless they say otherwise.

    A sum in 16 bits rounds away more of each term the more there are, be they of micro-batches or of ranks.
    """
    if dtype == "float32" or entries.get(_ACCUMULATION) in _SPELLINGS[dtype]:
        return dict(entries)
    terms = {_ACCUMULATION: micro_batches, _COMMUNICATION: dp}
    return {key: "fp32" for key, count in terms.items() if count > 1} | dict(entries)


def is_fp32(spelling: str | None) -> bool:
    return spelling in _SPELLINGS["float32"]


def has_fp16() -> bool:
    """DeepSpeed's test for a CPU, which can be made before launch. Each rank asks it about any other device."""
    import torch  # Only now, as most configs are checked without it.

    return torch.accelerator.device_count() > 0 or (
        torch.backends.mkldnn.is_available() and bool(torch.ops.mkldnn._is_mkldnn_fp16_supported())
    )


def _refuse_other_dtypes(entries: Mapping[str, Any], dtype: str) -> None:
    allowed = {
        _ACCUMULATION: (*_SPELLINGS[dtype], *_SPELLINGS["float32"]),
        "data_types.param_dtype": _SPELLINGS[dtype],
        _COMMUNICATION: (_SPELLINGS[dtype][0], "fp32"),
    }
    for key, spellings in allowed.items():
        if key in entries and entries[key] not in spellings:
            raise DsccError(
                f"{key} is {show(entries[key])} in the DeepSpeed config, but the model trains in {dtype}",
                f"remove it, or set it to {show(spellings[0])}",
            )
