"""Backends for tests that run in the tests' own process, on its CPU."""

import torch

from tpuchat.engine.backends.base import Backend
from tpuchat.engine.backends.cpu.backend import CpuBackend
from tpuchat.engine.backends.cuda import CudaBackend
from tpuchat.engine.backends.step import Compilation
from tpuchat.engine.backends.tpu.backend import TpuBackend


def cpu(**changes):
    """The real one. With compiler="eager", Dynamo traces as usual but Inductor's minutes are saved."""
    backend = CpuBackend()
    vars(backend).update(changes)
    backend.claim()
    return backend


class AsCuda(CudaBackend):
    """The steps of a GPU, with its sampler and attention, launched ahead and traced whole. It has no CUDA graphs."""

    start_fetch = Backend.start_fetch

    def __init__(self):
        self.device = torch.device("cpu")

    def compile(self, function, **_):
        return torch.compile(function, backend="eager", fullgraph=True, dynamic=False)


class Padded(AsCuda):
    """The shapes of a TPU, for quick tests of what the loop does with them. The simulator runs the real thing."""

    compiles_eager_ops = True
    has_exact_float32 = True
    prefill_chunks = (32, 512)

    def compile(self, function, **_):
        return function


class AsTpu(Padded):
    """The same, with the attention and the experts of the TPU's fast path."""

    fast_path_changes = TpuBackend.fast_path_changes

    def compile_fast_step(self, step, group):
        def run():
            with self.fast_path_changes(step.model, step.shape):
                return step.run()

        return Compilation(lambda: run)


class Faulty(Padded):
    """Passes the fast programs of one shape through `fault`, which takes the step and returns a program."""

    def __init__(self, tokens, fault):
        super().__init__()
        self.tokens, self.fault = tokens, fault

    def compile_fast_step(self, step, group):
        program = self.fault(step) if step.shape.tokens == self.tokens else step.run
        return Compilation(lambda: program)


def forgets(tensors_of):
    """A program whose writes to some tensors are lost, as if a donated buffer had come back unchanged."""

    def fault(step):
        def run():
            before = [tensor.clone() for tensor in tensors_of(step)]
            outputs = step.run()
            for tensor, value in zip(tensors_of(step), before, strict=True):
                tensor.copy_(value)
            return outputs

        return run

    return fault
