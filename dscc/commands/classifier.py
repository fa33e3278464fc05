"""Recognises a model that gives a row of tokens one label."""

import inspect
from dataclasses import dataclass, replace

from torch import nn

from dscc.compiler.capture.example import token_format
from dscc.models import source_of
from dscc.runtime.data.encoding.classes import Classes
from dscc.runtime.engine.program import Program
from dscc.runtime.program.compiled import example_like
from dscc.runtime.spec.manifest.token_format import TokenFormat


@dataclass(frozen=True)
class Classifier:
    format: TokenFormat
    classes: Classes


def classifier_of(program: Program) -> Classifier | None:
    """The program as a classifier, if its batch is tokens and one tensor more with a class or scores for each row."""
    if program.manifest.recipe.tokens or program.manifest.recipe.origin is None:
        return None
    example = example_like(program.manifest.training[0])
    targets = [
        key for key, value in example.items() if value.ndim == 1 or (value.ndim == 2 and value.is_floating_point())
    ]
    if len(targets) != 1:
        return None
    module, key = source_of(program).module, targets[0]
    labels = example.pop(key)
    format = token_format(module, example)
    heads = [part.out_features for part in module.modules() if isinstance(part, nn.Linear)]
    if format is None or format.labels or not heads:
        return None
    config = getattr(module, "config", None)
    text_config = config.get_text_config() if config and hasattr(config, "get_text_config") else None
    names = dict(getattr(config, "label2id", None) or {})
    names |= {name: int(index) for index, name in (getattr(config, "id2label", None) or {}).items()}
    scores = tuple(labels.shape[1:]) if labels.is_floating_point() else None
    padding = getattr(text_config, "pad_token_id", None) or 0
    classes = Classes(getattr(config, "num_labels", heads[-1]), names, scores, padding)
    masks = {"attention_mask"} & inspect.signature(module.forward).parameters.keys()
    dtypes = {**format.dtypes, key: program.manifest.training[0].inputs[key].dtype}
    ones = tuple(dict.fromkeys((*format.ones, *masks)))
    return Classifier(replace(format, labels=key, ones=ones, shift=False, causal=False, dtypes=dtypes), classes)
