"""The names of the dtypes that a model can train in. Nothing here imports torch."""

FULL_NAMES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16", "fp64": "float64"}


def full_name(dtype: object) -> str:
    """torch's name for a dtype, or for any spelling of one."""
    name = str(dtype).removeprefix("torch.")
    return FULL_NAMES.get(name, name)
