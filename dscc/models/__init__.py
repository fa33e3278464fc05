"""What leads from a program back to its model: to the weights, and to compiling it again."""

from dscc.compiler.loading.source import ModelSource
from dscc.models.live import LiveModel
from dscc.models.saved import SavedModel
from dscc.runtime.engine.program import Program
from dscc.runtime.program.compiled import CompiledProgram


def model_of(program: CompiledProgram) -> LiveModel | SavedModel:
    assert isinstance(program.model, LiveModel | SavedModel)
    return program.model


def source_of(program: Program) -> ModelSource:
    """The model as the user gave it."""
    return model_of(program).original_source
