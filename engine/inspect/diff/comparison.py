"""Finds two checkpoints, pairs their weights, and puts together everything that differs."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from msgspec.structs import replace

from tpuchat import text
from tpuchat.catalog.download import OnProgress, fetch_weights, no_progress
from tpuchat.catalog.locate import locate
from tpuchat.catalog.source import Source
from tpuchat.catalog.weight_files import ADAPTER_CONFIG
from tpuchat.config.settings import model_key
from tpuchat.engine.inspect.diff import names, settings, tokenizer
from tpuchat.engine.inspect.diff.measure import describe, measure
from tpuchat.engine.inspect.diff.side import Side
from tpuchat.engine.inspect.diff.weight import Weight
from tpuchat.engine.loading import adapters, leftovers
from tpuchat.errors import BadInput, Failure
from tpuchat.protocol.diff import Diff, TensorChange, combined_change


@dataclass(frozen=True, kw_only=True)
class Request:
    before: str | None  # None stands for the base of AFTER, which must then be an adapter.
    after: str
    before_revision: str | None = None
    after_revision: str | None = None
    base: str | None = None  # The model that adapters go on, in place of the one that they name.
    base_revision: str | None = None
    trust_remote_code: bool = False


class Comparison:
    """Compares two checkpoints. The constructor refuses an unsuitable pair before their weights are downloaded."""

    def __init__(self, request: Request, on_download: OnProgress = no_progress) -> None:
        self._request, self._on_download = request, on_download
        self._notices: list[str] = []
        self._before, self._after = (Side(*one, request.trust_remote_code, on_download) for one in self._locate())
        self._old, self._new = self._before.weights(), self._after.weights()
        self._pairs = names.pair(self._old, self._new)
        self._require_same_architecture()
        self._tokenizers = tokenizer.compare(self._before, self._after)

    def run(self, on_progress: Callable[[float], None] = lambda _: None) -> Diff:
        """Read the weights. `on_progress` is given the share of them that has been read."""
        before, after = self._before, self._after
        for source in (*before.sources, *after.sources):
            fetch_weights(source, self._on_download)
        wanted = sorted(filter(self._needs_comparing, self._pairs), key=text.natural_order)
        done, total = 0, sum(self._old[name].elements for name in wanted)
        changes = []
        for name in wanted:
            on_progress(done / (total or 1))
            changes.append(self._compare(name))
            done += self._old[name].elements
        if before.adapter and after.adapter:
            changes = self._with_updates(changes)
        return Diff(
            before=before.name,
            after=after.name,
            relative_change=combined_change(changes),
            tensors=changes,
            added=_unpaired(after, set(self._pairs.values())),
            removed=_unpaired(before, set(self._pairs)),
            config=settings.config_changes(before, after),
            generation_config=settings.generation_changes(before, after),
            adapter_config=settings.adapter_changes(before, after),
            tokenizer=self._tokenizers.settings,
            tokens=self._tokenizers.tokens,
            chat_template=self._tokenizers.chat_template,
            notices=list(dict.fromkeys([*self._notices, *before.notices, *after.notices, *self._tokenizers.notices])),
        )

    def _locate(self) -> list[tuple[Source, Source | None]]:
        """Return each side's model, and its adapter if it has one."""
        request = self._request
        after = self._find(request.after, request.after_revision)
        if request.before is None:
            model, adapter = self._with_base(after, other=None)
            if not adapter:
                cause = f"{after.name} is not an adapter, so there is nothing to compare it with."
                raise BadInput(cause, "Name two checkpoints: the earlier one, and then the later one.")
            return [(model, None), (model, adapter)]
        before = self._find(request.before, request.before_revision)
        if request.base and not (before.is_adapter or after.is_adapter):
            raise BadInput("--base names the base of an adapter, and neither side is one.", "Leave it out.")
        return [self._with_base(before, other=after), self._with_base(after, other=before)]

    def _find(self, name: str, revision: str | None = None) -> Source:
        if not name.strip():
            raise BadInput("A checkpoint's name is empty.", "Give a Hub id such as Qwen/Qwen3-0.6B, or a folder.")
        return locate(model_key(name), revision, with_code=self._request.trust_remote_code)

    def _with_base(self, source: Source, other: Source | None) -> tuple[Source, Source | None]:
        """An adapter goes on the base that it names. If that is not available, it goes on the other side's model."""
        if not source.is_adapter:
            return source, leftovers.adapter_beside(source)
        declared = adapters.declared_base(source)
        if self._request.base:
            if (base := self._find(self._request.base, self._request.base_revision)).is_adapter:
                raise BadInput(f"{base.name} is an adapter too.", "Give --base a full model.")
            return base, source
        with suppress(Failure):
            if not (base := self._find(declared, source.table(ADAPTER_CONFIG).get("revision"))).is_adapter:
                if other and not other.is_adapter and other.name != base.name:
                    notice = f"{source.name} is merged into its own base, {base.name}. --base names another."
                    self._notices.append(notice)
                return base, source
        if declared:
            cause = f"The base of {source.name}, {declared}, is not available."
        else:
            cause = f"{source.name} names no base."
        if not other or other.is_adapter:
            raise BadInput(cause, "Name the model that it was trained on, with `tpuchat diff --base MODEL`.")
        self._notices.append(f"{cause} It is merged into {other.name} instead.")
        return other, source

    def _require_same_architecture(self) -> None:
        before, after = self._before, self._after
        comparable = sum(map(self._is_comparable, self._pairs))
        fewest = min(len(self._old), len(self._new))
        kinds = f"{before.architecture} and {after.architecture}"
        if 2 * comparable <= fewest:
            detail = f"{comparable:,} of {text.plural(fewest, 'tensor')} match in name and shape."
            if before.architecture != after.architecture:
                detail = f"They are {kinds}, and {detail}"
            elif name := next((name for name in self._pairs if not self._is_comparable(name)), None):
                old, new = self._old[name].shape, self._new[self._pairs[name]].shape
                detail += f" For one, {name} is {text.shape(old)} in the first and {text.shape(new)} in the second."
            cause = f"{before.name} and {after.name} have different architectures. {detail}"
            raise BadInput(cause, "Compare checkpoints of one model. `tpuchat score --against` compares predictions.")
        if before.architecture != after.architecture:
            self._notices.append(f"The architectures differ: {kinds}. The tensors that both have are compared.")

    def _is_comparable(self, name: str) -> bool:
        """Whether the shapes are equal, or differ only in the number of tokens."""
        old, new = self._old[name].shape, self._new[self._pairs[name]].shape
        return old == new or (name in self._before.vocabulary_weights and old[1:] == new[1:])

    def _needs_comparing(self, name: str) -> bool:
        """A weight that is tied on both sides is compared once, under the name that it is stored by."""
        return not (self._before.is_implied(name) and self._after.is_implied(self._pairs[name]))

    def _compare(self, name: str) -> TensorChange:
        old, new = self._old[name], self._new[self._pairs[name]]
        return measure(name, old, new) if self._is_comparable(name) else describe(name, old, new)

    def _with_updates(self, changes: list[TensorChange]) -> list[TensorChange]:
        """Add the size of each adapter's own update, against which their difference can be judged."""
        old, new = (_update_sizes(side.unmerged_weights(), side.adapted) for side in (self._before, self._after))
        return [
            replace(
                change, before_update=old.get(change.name, 0.0), after_update=new.get(self._pairs[change.name], 0.0)
            )
            for change in changes
        ]


def _update_sizes(base: dict[str, Weight], adapted: dict[str, Weight]) -> dict[str, float | None]:
    return {name: measure(name, base[name], weight).relative_change for name, weight in adapted.items() if name in base}


def _unpaired(side: Side, paired: set[str]) -> list[str]:
    unpaired = (name for name in side.weights().keys() - paired if not side.is_implied(name))
    return sorted(unpaired, key=text.natural_order)
