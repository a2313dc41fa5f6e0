"""Checks why this host's chips can or cannot be used. Nothing here changes the host or opens a chip."""

import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tpuchat import chips
from tpuchat.doctor import envfile, host, hub, software, variables
from tpuchat.doctor.findings import Finding, Report, worst_first


def examine(env_file: Path | None = None, root: Path = Path("/"), environ: Mapping[str, str] = os.environ) -> Report:
    """Run every check, and return the findings with the worst first. `root` holds sys, proc, dev and tmp."""
    in_file = envfile.read(env_file) if env_file else None
    present = chips.on_the_bus(root)
    with ThreadPoolExecutor() as pool:
        hub_access = pool.submit(hub.hub_access)
        torch = software.probe_torch(environ)
    on_tpu = bool(present) or torch.device == "tpu"
    chip_count, bad_visibility = torch.chips, list[Finding]()
    if torch.device == "tpu":  # torch counts hidden chips too.
        chip_count, bad_visibility = variables.visible_chips(environ, present)
    settings = variables.of_environment(environ)
    if bad_visibility:
        settings = [setting for setting in settings if setting.name not in chips.VISIBILITY_VARIABLES]
    findings = [
        *bad_visibility,
        *software.versions(on_tpu),
        software.chips_seen(torch, present),
        *software.unused_gpu(torch, environ, root),
        *host.device_nodes(present, root),
        *host.claims(present, root),
        *variables.check(settings, on_tpu),
        *(variables.check_file(in_file, env_file) if env_file and in_file is not None else []),
        *variables.slice_set_up(environ, present),
        *([host.allocator(environ, root), *host.hugepages(root)] if on_tpu else []),
        *host.free_disk(),
        host.compiler(environ),
        hub_access.result(),
    ]
    device = None if present and torch.device != "tpu" else torch.device
    return Report(device, chip_count, worst_first(findings))
