"""From options to running ranks: find the hardware, plan, download, then be the one rank or start them all."""

from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from tpuchat.engine.backends import detect
from tpuchat.engine.backends.registry import backend_for
from tpuchat.engine.distributed import launcher
from tpuchat.engine.distributed.control_group import ControlGroup
from tpuchat.engine.distributed.worker import run_driver
from tpuchat.engine.loading import adapters, load_plan, weights
from tpuchat.engine.server.server import Server
from tpuchat.protocol.messages import Notice, Progress
from tpuchat.text import plural


def launch(server: Server) -> None:
    options = server.options
    hosts, hardware = detect.find_hardware(options)
    server.device = hardware.device
    backend = backend_for(hardware)
    server.options = options = replace(options, model=options.model or backend.default_model)
    rendezvous = launcher.Rendezvous(hosts, options, server) if len(hosts) > 1 else None

    server.emit(Progress("Reading the model's config"))
    prepared = load_plan.prepare(options, hardware)
    weights.require_loadable(prepared)
    for notice in _notices(prepared):
        server.emit(Notice(notice))
    ranks = prepared.plan.tp_size
    if ranks == 1:
        run_driver(server, lambda: prepared, backend, ControlGroup())
    weights.prepare_host(prepared, server.emit)
    server.emit(Progress(f"Starting {ranks} ranks"))
    launcher.start_group(server, launcher.LaunchSpec(options, prepared.pinned, hardware, ranks), rendezvous)


def _notices(prepared: load_plan.LoadPlan) -> Iterator[str]:
    options, hardware, plan, source = prepared.options, prepared.hardware, prepared.plan, prepared.source
    if source.unreachable:
        yield f"Using the cached copy of {source.name}. {source.unreachable}"
    choice = f"Using {hardware.name}: {hardware.reason}."
    if plan.tp_size > 1 or hardware.count > 1:
        choice += f" Taking {plural(plan.tp_size, backend_for(hardware).rank_noun)}: {plan.reason}."
    yield choice
    if options.tp_rules and plan.tp_size == 1:
        yield "The tp_plan overrides have no effect on one chip."
    if (quantized := prepared.quantization) and quantized.expands:
        yield f"The {quantized.scheme} weights are expanded to {plan.dtype} as they load, so they save no memory."
    elif quantized and not quantized.compiles:
        yield f"transformers cannot compile {quantized.scheme} layers, so the model runs eagerly."
    if prepared.adapter:
        if (declared := adapters.declared_base(prepared.adapter)) and Path(declared).name != Path(source.name).name:
            yield f"The adapter was trained on {declared}. Its shapes fit {source.name}, but its effect may not."
        if plan.tp_size > 1 and plan.dtype != "float32":
            yield f"The adapter is merged before sharding, and {plan.dtype} rounds its smallest changes away."
