"""What `tpuchat score` prints."""

import math

from tpuchat.catalog.runs import FINAL
from tpuchat.cli import output
from tpuchat.session import score_wording as wording
from tpuchat.session.scores import KL_TOP_TOKENS, NEGLIGIBLE_KL, Checkpoint, Score, ScoredToken, best_of
from tpuchat.text import quoted_token, without_file_name

_LISTED, _LISTED_IN_JSON = 5, 20
_CHARACTERS_BEFORE = 24
_PLOT_HEIGHT = 11


def notices_of(result: Score | list[Checkpoint]) -> list[str]:
    scores = [one.score for one in result if one.score] if isinstance(result, list) else [result]
    return list(dict.fromkeys(notice for score in scores for notice in score.notices_of_both_sides))


def print_score(score: Score) -> None:
    output.print_table(wording.figures_table(score))
    _paragraph(wording.describe_method(score))
    differences = score.differences(_LISTED)
    if not (score.against and differences):
        _print_worst(score)
        return
    _paragraph(wording.describe_divergence(score))
    if differences[0].kl < NEGLIGIBLE_KL:
        _paragraph("The two agree at every token, to within rounding.")
        return
    other = score.against.score.label
    _paragraph(f"The two differ most at these places. Each shows its likeliest token, and AGAINST is {other}.")
    rows = [
        (wording.format_kl(kl), *_place(score, ours), _guess(ours), _guess(theirs)) for kl, ours, theirs in differences
    ]
    output.print_table([("KL", "AT", "CONTEXT", "MODEL", "AGAINST"), *rows])


def _print_worst(score: Score) -> None:
    _paragraph("The tokens with the highest loss:")
    rows = [
        (f"{token.loss:.2f}", *_place(score, token), quoted_token(token.text), _guess(token))
        for token in score.worst(_LISTED)
    ]
    output.print_table([("LOSS", "AT", "CONTEXT", "TOKEN", "EXPECTED"), *rows])


def print_run(checkpoints: list[Checkpoint]) -> None:
    best = best_of(checkpoints)
    assert best and best.score  # noqa: PT018
    listed, method = list(checkpoints), wording.describe_method(best.score)
    if against := best.score.against:
        listed.append(Checkpoint(against.score.label, against.score.setup.model, step=None, score=against.score))
        method += "" if against.kl is None else f" {wording.describe_kl_method(against.score.label)}"
    output.print_table(wording.run_table(listed))
    steps, losses = zip(*wording.plotted_steps(checkpoints), strict=True)
    if len(steps) > 1:
        output.report()
        output.print_plot("Loss against step", steps, losses, _PLOT_HEIGHT, missing="failed")
    _paragraph(f"The best of the run is {best.name}, with a loss of {best.score.loss:.4f}.")
    _paragraph(method)
    for checkpoint in checkpoints:
        if checkpoint.problem:
            _paragraph(f"{checkpoint.name} failed. {checkpoint.problem.cause} {checkpoint.problem.fix}")


def as_json(result: Score | list[Checkpoint]) -> dict[str, object]:
    """A run's own figures are those of the model at the top of its folder, or else of its best checkpoint."""
    if isinstance(result, Score):
        return _summary(result) | _details(result)
    best = best_of(result)
    assert best and best.score  # noqa: PT018
    own = next((one.score for one in result if one.name == FINAL and one.score), best.score)
    checkpoints = [
        {"name": name, "model": model, "step": step, "loss": None, "problem": problem}
        | (_summary(score) if score else {})
        for name, model, step, score, problem in result
    ]
    return as_json(own) | {"checkpoints": checkpoints, "best": best.name}


def _summary(score: Score) -> dict[str, object]:
    fields = {
        name: getattr(score, name) for name in ("tokens", "loss", "perplexity", "bits_per_byte", "window", "stride")
    }
    for name in ("model", "revision", "adapter", "device", "dtype", "quantize", "tp_size"):
        fields[name] = getattr(score.setup, name)
    if against := score.against:
        fields |= {"against": _summary(against.score), "kl": against.kl, "top1_agreement": against.top1_agreement}
        fields["kl_top_tokens"] = KL_TOP_TOKENS
    return fields


def _details(score: Score) -> dict[str, object]:
    records = [
        {"where": one.where, "tokens": len(one.losses), "loss": math.fsum(one.losses) / len(one.losses)}
        for one in score.documents
        if one.losses
    ]
    details: dict[str, object] = {"records": records, "worst": list(map(_token, score.worst(_LISTED_IN_JSON)))}
    if score.against:
        details["differences"] = [
            _token(token) | {"kl": kl, "against": _prediction(other)}
            for kl, token, other in score.differences(_LISTED_IN_JSON)
        ]
    return details


def _token(token: ScoredToken) -> dict[str, object]:
    return {name: getattr(token, name) for name in ("where", "position", "before", "text")} | _prediction(token)


def _prediction(token: ScoredToken) -> dict[str, object]:
    return {"loss": token.loss, "guess": token.guess, "guess_logprob": token.guess_logprob}


def _place(score: Score, token: ScoredToken) -> tuple[str, str]:
    """The token's line in the file, and the text that comes before it."""
    at = without_file_name(token.where) if len(score.documents) > 1 else f"token {token.position:,}"
    before = " ".join(token.before.replace("\n", "\\n").split())
    return at, before if len(before) <= _CHARACTERS_BEFORE else "…" + before[1 - _CHARACTERS_BEFORE :]


def _guess(token: ScoredToken) -> str:
    return f"{quoted_token(token.guess)} {math.exp(token.guess_logprob):.0%}"


def _paragraph(text: str) -> None:
    output.report()
    output.paragraph(text)
