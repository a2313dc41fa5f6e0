"""Answers many prompts with one side and then with the other, so that each side loads once. Nothing is saved."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import asdict, replace

from tpuchat.config import prompts as prompt_files
from tpuchat.config.prompts import Prompt
from tpuchat.config.settings import Settings, Values
from tpuchat.protocol.options import Sampling
from tpuchat.protocol.records import Problem, Reply, Setup
from tpuchat.session import sides
from tpuchat.session.compare import first_difference
from tpuchat.session.compare_labels import labels
from tpuchat.session.one_off import Outcome, answer
from tpuchat.session.session import Session
from tpuchat.text import one_line, plural

_LONGEST_LABEL = 160


@dataclass
class LoadedSide:
    settings: Settings
    setup: Setup
    sampling: Sampling  # With the model's defaults filled in.
    label: str

    @property
    def is_sampled(self) -> bool:
        return bool(self.sampling.temperature) and self.sampling.top_k != 1 and self.sampling.beams == 1


class Pair(NamedTuple):
    """What both sides made of one prompt."""

    prompt: Prompt
    outcomes: tuple[Outcome, Outcome]
    first_difference: int | None  # None if the replies are the same, or if one is missing.

    @property
    def problem(self) -> Problem | None:
        return next((outcome for outcome in self.outcomes if isinstance(outcome, Problem)), None)

    @property
    def notices(self) -> list[str]:
        return list(dict.fromkeys(text for one in self.outcomes if isinstance(one, Reply) for text in one.notices))

    @property
    def differs(self) -> bool:
        return self.first_difference is not None

    @property
    def verdict(self) -> str:
        if self.first_difference is not None:
            return f"differs at token {self.first_difference + 1:,}"
        return "failed" if self.problem else "same"


@dataclass
class PromptComparison:
    """A comparison that fills in as `run` goes on, so that what is done can be read if it is stopped."""

    prompts: list[Prompt]
    given: Values  # The settings of the second side.
    alternatives: int = 0  # How many to record for each token.
    loaded_sides: list[LoadedSide] = field(default_factory=list)
    pairs: list[Pair] = field(default_factory=list)
    answered: int = 0  # By both sides together.

    async def run(self, session: Session, on_progress: Callable[[], None]) -> None:
        """Answer with the session's settings, and then with the other side's, which the engine is left with."""
        other = await sides.other_side(session, self.given)
        seeds = [secrets.randbelow(2**32) for _ in self.prompts]  # Shared, so that only the settings differ.
        firsts: list[Outcome] = []
        for settings in (session.settings, other):
            await self._load(session, settings)
            on_progress()
            for index, (prompt, seed) in enumerate(zip(self.prompts, seeds, strict=True)):
                seeded = settings if settings.sampling.seed is not None else settings.changed({"seed": seed})
                outcome = await answer(session, prompt.turns, seeded.changed({"logprobs": self.alternatives}))
                if settings is other:
                    self.pairs.append(_pair(prompt, firsts[index], outcome))
                else:
                    firsts.append(outcome)
                self.answered += 1
                on_progress()

    @property
    def activity(self) -> str:
        """What `run` is doing, in words."""
        side, done = divmod(self.answered, len(self.prompts))
        if side >= len(self.loaded_sides):
            return f"Loading side {side + 1} of 2" if side < 2 else ""
        return f"Side {side + 1} of 2, prompt {done + 1:,} of {len(self.prompts):,}: {self.loaded_sides[side].label}"

    @property
    def counts(self) -> dict[str, int]:
        different, failed = sum(pair.differs for pair in self.pairs), sum(bool(pair.problem) for pair in self.pairs)
        return {"different": different, "same": len(self.pairs) - different - failed, "failed": failed}

    @property
    def summary(self) -> str:
        different, same, failed = self.counts.values()
        share = f"{len(self.pairs):,} of " if len(self.pairs) < len(self.prompts) else ""
        counts = f"{different:,} different, {same:,} the same" + (f", {failed:,} failed" if failed else "")
        return f"{share}{plural(len(self.prompts), 'prompt')}: {counts}"

    @property
    def notices(self) -> list[str]:
        """What the user must know to read the result."""
        notices = []
        named_sides = zip(("left", "right"), self.loaded_sides, strict=False)
        if sampled := [name for name, side in named_sides if side.is_sampled]:
            subject = "Replies are" if len(sampled) == len(self.loaded_sides) else f"The {sampled[0]} side is"
            notices.append(f"{subject} sampled, not greedy, so some differences may be chance.")
        return notices + prompt_files.notices_of(self.prompts)

    async def _load(self, session: Session, settings: Settings) -> None:
        """Load a side. Once both are known, their labels name every difference between them."""
        await session.controller.use(settings)
        loaded = session.engine.loaded
        assert loaded
        chosen = {name: value for name, value in asdict(settings.sampling).items() if value not in (None, ())}
        name = session.names.with_adapter(loaded.setup)
        self.loaded_sides.append(LoadedSide(settings, loaded.setup, replace(loaded.sampling, **chosen), name))
        if len(both := self.loaded_sides) == 2:
            blank_replies = [Reply(setup=side.setup, sampling=side.sampling) for side in both]
            headings = labels(self.given, [side.settings for side in both], blank_replies, session.names)
            for side, heading in zip(both, headings, strict=True):
                side.label = one_line(heading, _LONGEST_LABEL)


def _pair(prompt: Prompt, first: Outcome, second: Outcome) -> Pair:
    index = first_difference(first, second) if isinstance(first, Reply) and isinstance(second, Reply) else None
    return Pair(prompt, (first, second), index)
