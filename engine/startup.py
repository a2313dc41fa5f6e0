"""The launcher: find the hardware, plan, download, and then be the one rank or start them all."""

from collections.abc import Iterator

from msgspec.structs import replace

from tpuchat.engine.backends import detect
from tpuchat.engine.backends.registry import backend_for
from tpuchat.engine.distributed import launcher
from tpuchat.engine.distributed.control_group import ControlGroup
from tpuchat.engine.distributed.rendezvous import Rendezvous
from tpuchat.engine.distributed.worker import run_driver
from tpuchat.engine.front_link import FrontLink
from tpuchat.engine.loading import load_plan, preflight, weights
from tpuchat.protocol.messages import Notice, Phase, Placed, Planned, Progress
from tpuchat.protocol.options import EngineOptions
from tpuchat.protocol.records import Problem
from tpuchat.text import plural


def launch(options: EngineOptions, front: FrontLink) -> Problem:
    """Run the engine's ranks until they end, and return why they did."""
    hosts, hardware = detect.find_hardware(options)
    backend = backend_for(hardware)
    model = options.model or backend.default_model
    options = replace(options, model=model)
    front.send(Planned(model, hardware.device, files={}))
    front.send(Placed(hardware))
    rendezvous = Rendezvous(hosts, options, front.send) if len(hosts) > 1 else None

    front.send(Progress(Phase.STARTING, "Reading the model's config"))
    prepared = load_plan.prepare(options, hardware, on_update=weights.download_progress(front.send))
    weights.require_loadable(prepared)
    front.send(Planned(model, hardware.device, prepared.files))
    for notice in preflight.notices(prepared.source, prepared.adapter, prepared.config, options.trust_remote_code):
        front.send(Notice(notice))
    front.send(Notice(_choice_of_hardware(prepared), routine=not hardware.is_fallback))
    for notice in _notices_about_the_plan(prepared):
        front.send(Notice(notice))
    for notice in prepared.adapter_notices():
        front.send(Notice(notice, about_adapter=True))
    chips = backend.reserve(prepared.plan.tp_size // hardware.hosts, front.send)
    front.send(Placed(hardware, prepared.plan, chips))
    if prepared.plan.tp_size == 1:
        backend.prepare_single_rank()
        if prepared.loads_from_copy:
            weights.prepare_host(prepared, front.send)
        run_driver(front, options, lambda: prepared, backend, ControlGroup())

    spec = launcher.LaunchSpec.of(prepared, hosts if rendezvous else [])
    if rendezvous:
        rendezvous.publish(spec)  # Before this host's download, so that all hosts download at once.
    weights.prepare_host(prepared, front.send)
    if rendezvous:
        rendezvous.wait_for_workers()
    front.send(Progress(Phase.STARTING, f"Starting {spec.ranks} ranks"))
    return launcher.run_agent(spec, host_index=0) or Problem("The ranks lost their connection to each other.")


def _choice_of_hardware(prepared: load_plan.LoadPlan) -> str:
    hardware, plan = prepared.hardware, prepared.plan
    choice = f"Using {hardware.name}: {hardware.reason}."
    if plan.tp_size > 1 or hardware.count > 1:
        choice += f" Taking {plural(plan.tp_size, backend_for(hardware).rank_noun)}, {plan.reason}."
    return choice


def _notices_about_the_plan(prepared: load_plan.LoadPlan) -> Iterator[str]:
    options, plan = prepared.options, prepared.plan
    if options.tp_rules and plan.tp_size == 1:
        yield "The tp_plan overrides have no effect on one chip."
    if plan.quantize:
        yield f"Quantizing to int8, which covers {prepared.spec.share_in_int8:.0%} of the weights that a token reads."
    elif (quantized := prepared.quantization) and quantized.expands:
        yield f"The {quantized.scheme} weights are expanded to {plan.dtype} as they load, so they save no memory."
    elif quantized and not quantized.compiles:
        yield f"transformers cannot compile {quantized.scheme} layers, so the model runs eagerly."
