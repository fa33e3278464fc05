"""The parameters that transformers keeps in fp32 when it loads a model in 16 bits."""

import re
import sys

import torch
from torch import nn


def kept_in_fp32(model: nn.Module, dtype: torch.dtype) -> frozenset[str]:
    """Every name of those parameters, also of a model inside `model`. One that is in `dtype` already stays so."""
    modeling = sys.modules.get("transformers.modeling_utils")
    kept = set[nn.Parameter]()
    for part in model.modules():
        if modeling and isinstance(part, modeling.PreTrainedModel) and (globs := part._get_dtype_plan(dtype)):
            pattern = re.compile("|".join(glob.replace("*", ".*") for glob in globs))
            for name, parameter in part.named_parameters(remove_duplicate=False):
                own_name = re.sub(r"\.(base_layer|original_module|modules_to_save\.\w+)\.", ".", name)  # Under peft.
                if parameter.is_floating_point() and parameter.dtype != dtype and pattern.search(own_name):
                    kept.add(parameter)
    return frozenset(name for name, parameter in model.named_parameters(remove_duplicate=False) if parameter in kept)
