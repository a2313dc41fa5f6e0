"""Checks what a name stands for: one checkpoint, or each of those in a training run's folder."""

from collections import defaultdict
from pathlib import Path

from msgspec.structs import replace

from tpuchat.catalog import contents, weight_files
from tpuchat.catalog.locate import locate
from tpuchat.catalog.runs import FINAL
from tpuchat.catalog.source import Source
from tpuchat.doctor.findings import CheckReport, Finding, has_error, worst_first
from tpuchat.engine.inspect.check.checker import Checker, OnProgress
from tpuchat.errors import Failure
from tpuchat.protocol.options import EngineOptions
from tpuchat.text import listing, plural


def check(
    options: EngineOptions, on_progress: OnProgress = lambda *_: None, download: bool = True, every: bool = False
) -> CheckReport:
    """Check `options.model`. With `every`, a run's checkpoints are checked even if its final model lies beside them.

    Raise BadInput only if there is nothing to check. Whatever is wrong with a model is a finding.
    """
    source, checker = _find(options), Checker(options, download, on_progress)
    if options.adapter:
        locate(options.adapter, as_adapter=True)  # A name that leads nowhere is bad input, and no fault of the model.
    inside = [] if source.commit or source.gguf else contents.checkpoints_in(source)
    has_weights = _has_weights(source)
    if inside and (every or not has_weights):
        folders = {name: source.folder / name for name in inside} | ({FINAL: source.folder} if has_weights else {})
        findings = _of_run({name: checker.check(Source(str(path), path)) for name, path in folders.items()})
        return CheckReport(source.name, findings)
    findings = checker.check(source)
    if inside:
        message = f"Only the model at the top was checked. `tpuchat check --all` also checks {listing(inside)}."
        findings.append(Finding("ok", "run", message))
    return CheckReport(source.name, worst_first(findings))


def _find(options: EngineOptions) -> Source:
    """Locate the model. Unlike the loader, accept a local folder that holds only parts of one."""
    assert options.model
    try:
        return locate(options.model, options.revision, options.trust_remote_code)
    except Failure:
        folder = Source(options.model, Path(options.model))
        is_local = folder.folder.is_absolute() and folder.folder.is_dir()
        if is_local and (folder.has("config.json") or _has_weights(folder) or contents.checkpoints_in(folder)):
            return folder
        raise


def _has_weights(source: Source) -> bool:
    try:
        return bool(weight_files.chosen(source)) or any(map(source.has, weight_files.ADAPTER_WEIGHTS))
    except Failure:  # Its config or its index is damaged, so it is meant to be a model.
        return True


def _of_run(by_checkpoint: dict[str, list[Finding]]) -> list[Finding]:
    """Lead with a verdict on the run, and give a fault that several checkpoints share only once."""
    holders = defaultdict(list)
    for name, findings in by_checkpoint.items():
        for finding in findings:
            if finding.level != "ok":
                holders[finding].append(name)
    merged = []
    for finding, names in holders.items():
        who = "every checkpoint" if len(names) == len(by_checkpoint) > 1 else listing(names)
        merged.append(replace(finding, subject=f"{who}, {finding.subject}"))
    sound = [name for name, findings in by_checkpoint.items() if not has_error(findings)]
    merged += [Finding("ok", name, "It has no errors.") for name in sound]
    broken = [name for name in by_checkpoint if name not in sound]
    if not broken:
        return [Finding("ok", "run", f"No errors in {plural(len(sound), 'checkpoint')}."), *worst_first(merged)]
    message = f"Errors in {len(broken)} of {plural(len(by_checkpoint), 'checkpoint')}: {listing(broken)}."
    return [Finding("error", "run", message, _advice(list(by_checkpoint), sound)), *worst_first(merged)]


def _advice(names: list[str], sound: list[str]) -> str:
    """Say what to do about a run that has broken checkpoints. Both lists are in the order of training."""
    if not sound:
        return "Fix the errors below, and check again."
    # A sound final model proves nothing by itself, since it may be a copy of an earlier checkpoint that did best.
    last_checkpoint = [name for name in names if name != FINAL][-1]
    if last_checkpoint in sound and names[-1] in sound:
        return "Later checkpoints are sound, so suspect the files and not the training. `tpuchat score` ranks them all."
    return f"The last one with no errors is {sound[-1]}."
