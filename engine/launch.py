"""From options to running ranks: find the hardware, plan, download, then be the one rank or start them all."""

from msgspec.structs import replace

from tpuchat.engine import device, loader, recipe, torchrun
from tpuchat.engine.group import Group
from tpuchat.engine.member import lead
from tpuchat.engine.server import Server
from tpuchat.engine.sharding.planner import require_fit
from tpuchat.protocol.messages import Notice, Progress
from tpuchat.text import plural


def launch(server: Server) -> None:
    options = server.options
    hosts, hardware = device.find_hardware(options)
    server.device = hardware.device
    server.options = options = replace(options, model=options.model or recipe.default_model(hardware))
    meeting = torchrun.Meeting(hosts, options, server) if len(hosts) > 1 else None

    server.emit(Progress("Reading the model's config"))
    prepared = recipe.prepare(options, hardware)
    plan = prepared.plan
    require_fit(plan)
    loader.require_packages(prepared)
    if prepared.source.unreachable:
        server.emit(Notice(f"Using the cached copy of {options.model}. {prepared.source.unreachable}"))
    choice = f"Using {hardware.name}: {hardware.reason}."
    if plan.tp_size > 1 or hardware.count > 1:
        choice += f" Taking {plural(plan.tp_size, 'rank' if hardware.device == 'cpu' else 'chip')}: {plan.reason}."
    server.emit(Notice(choice))
    if options.tp_rules and plan.tp_size == 1:
        server.emit(Notice("The tp_plan overrides have no effect on one chip."))

    if plan.tp_size == 1:
        lead(server, Group(), lambda: prepared)
    loader.download(prepared, server.emit)
    server.emit(Progress(f"Starting {plan.tp_size} ranks"))
    torchrun.start_group(server, torchrun.Orders(options, hardware, prepared.source.commit, plan.tp_size), meeting)
