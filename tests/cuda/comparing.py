"""Compares programs with their originals where both run on the rank's GPU."""

import copy
from contextlib import contextmanager
from unittest.mock import patch

import torch

import dscc
from dscc.compiler.capture.calling import loss_of
from dscc.models.live import LiveModel
from dscc.runtime.rank.mesh import Mesh
from dscc.runtime.rank.micro_batch import MicroBatch
from dscc.runtime.rank.module import RankModule
from dscc.runtime.rank.weights import checked_weights
from tests.support.harness import Step, assert_close, assert_same_tensors, sgd_config, share


def original_step(model, batch, loss=None):
    model = copy.deepcopy(model).cuda()
    value = loss_of(model, {key: x.cuda() for key, x in batch.items()}, loss)
    value.backward()
    return Step(value.item(), 0.0, _gradients(model.named_parameters()))


def lone_step(program, model, batch):
    """Without DeepSpeed, so that one rank can try many programs."""
    program = program.for_device()
    module = RankModule(program, checked_weights(program, model.state_dict()), Mesh.alone(torch.device("cuda", 0)))
    micro_batch = MicroBatch(module.variant(batch, training=True), batch)
    module.load([micro_batch], micro_batch.counts().float().cuda(), 1)
    value = module()
    value.backward()
    return Step(value.item(), 0.0, _gradients(module.held.items()))


def engine_step(program, model, batch):
    """With all rows in one micro-batch, so that both sides round alike."""
    rows = len(batch["input_ids"])
    engine = dscc.initialize(
        program, config=sgd_config(rows, rows // (program.plan.dp or program.plan.ep)), weights=model.state_dict()
    )
    engine.keep_gradients()
    value = engine.train_batch(share(engine, batch, rows // engine.dp_size))
    return Step(value.item(), 0.0, engine.full_gradients())


def assert_same_steps(got, want):
    assert_close(got.loss, want.loss, "loss", 2e-5)
    assert_same_tensors(got.gradients, want.gradients, "gradient")


@contextmanager
def counting_compiles():
    with patch.object(LiveModel, "compile", wraps=LiveModel.compile) as compiles:
        yield compiles


def _gradients(named):
    return {name: parameter.grad.cpu() for name, parameter in named if parameter.grad is not None}
