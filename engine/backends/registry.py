"""The backend for each device."""

from tpuchat.engine.backends.base import Backend
from tpuchat.engine.backends.cpu.backend import CpuBackend
from tpuchat.engine.backends.cuda import CudaBackend
from tpuchat.engine.backends.tpu.backend import TpuBackend
from tpuchat.protocol.records import Hardware

_BACKENDS = {backend.device_type: backend for backend in (TpuBackend, CudaBackend, CpuBackend)}


def backend_for(hardware: Hardware) -> Backend:
    return _BACKENDS[hardware.device]()
