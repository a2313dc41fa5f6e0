"""Looking inside the loaded model: its tokens, its tensors, and what each layer predicts."""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from functools import cache
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from tpuchat.engine.backends.cpu.layerwise import decoder_layers
from tpuchat.engine.distributed.control_group import ControlGroup
from tpuchat.engine.runtime.compile_log import CompileLog
from tpuchat.engine.sharding.readback import local
from tpuchat.engine.text.detokenize import Detokenizer
from tpuchat.engine.text.vocabulary import Vocabulary
from tpuchat.errors import Failure, nearest
from tpuchat.protocol.queries import LayerGuess, Piece, TensorStats
from tpuchat.protocol.records import Alternative, Turn

BINS = 40
_SLICE = 2**22
_LENS_ALTERNATIVES = 4


def tokenize(vocabulary: Vocabulary, text: str) -> list[Piece]:
    return explain(vocabulary, vocabulary.tokenizer.encode(text, add_special_tokens=False), [Turn("user", text)])


def explain(vocabulary: Vocabulary, ids: list[int], turns: list[Turn]) -> list[Piece]:
    """A token is injected if none of its text is from one of the turns."""
    detokenizer = Detokenizer(vocabulary.tokenizer, ())
    texts = [detokenizer.feed(id) for id in ids]
    if texts:
        texts[-1] += detokenizer.finish(drop_half_character=False)
    whole = "".join(texts)
    written, end = bytearray(len(whole) + 1), len(whole)
    starts = [0, *accumulate(map(len, texts))]
    for turn in reversed(turns):  # From the end, since old turns may have been left out.
        content = turn.content.strip()
        if content and (start := _find_turn(whole, content, end, ids, starts, vocabulary)) >= 0:
            written[start : start + len(content)] = b"\1" * len(content)
            end = start
    return [
        Piece(
            id,
            text,
            _bytes_of(vocabulary, id).hex(" "),
            id in vocabulary.special_ids,
            1 not in written[start : start + max(len(text), 1)],
        )
        for id, text, start in zip(ids, texts, starts, strict=False)
    ]


def _find_turn(whole: str, content: str, end: int, ids: list[int], starts: list[int], vocabulary: Vocabulary) -> int:
    """The last place before `end` with this content. A short one, such as "a", is also inside the template's words."""
    specials = {start for id, start in zip(ids, starts, strict=False) if id in vocabulary.special_ids}
    last = place = whole.rfind(content, 0, end)
    while place >= 0:
        after = place + len(content)
        after += len(whole[after:]) - len(whole[after:].lstrip())
        if after in specials or after == len(whole):
            return place
        place = whole.rfind(content, 0, place + len(content) - 1)
    return last


def _bytes_of(vocabulary: Vocabulary, token_id: int) -> bytes:
    text, spelling = vocabulary.text_of(token_id), vocabulary.tokenizer.convert_ids_to_tokens(token_id) or ""
    if "\ufffd" not in text:
        return text.encode()
    if spelling.startswith("<0x"):
        return bytes.fromhex(spelling[3:5])
    alphabet = _byte_level_alphabet()
    return bytes(alphabet[letter] for letter in spelling) if set(spelling) <= alphabet.keys() else text.encode()


@cache
def _byte_level_alphabet() -> dict[str, int]:
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    return {letter: byte for byte, letter in bytes_to_unicode().items()}


def find_tensor(model: Any, name: str) -> str:
    """A loaded tensor's name, from its name in the checkpoint, which may have other prefixes."""
    names = list(model.state_dict())
    parts = name.split(".")
    for first in range(len(parts) - 1):
        ending = "." + ".".join(parts[first:])
        if len(matches := [own for own in names if f".{own}".replace(".base_layer", "").endswith(ending)]) == 1:
            return str(matches[0])
    raise Failure(f"The loaded model has no tensor {name}; transformers may have fused it.", nearest(name, names))


def measure(model: Any, name: str, group: ControlGroup) -> TensorStats:
    """On the host, so that nothing compiles. Of ranks that hold the same values, only the first counts them."""
    tensor = model.state_dict()[name]
    counts = group.is_leader
    if mesh := getattr(tensor, "device_mesh", None):
        places = zip(tensor.placements, mesh.get_coordinate(), strict=True)
        counts = all(place == 0 for placement, place in places if placement.is_replicate())
    values = local(tensor).cpu().flatten() if counts else torch.empty(0)

    def finite() -> Iterator[Tensor]:
        return (kept for part in values.split(_SLICE) if len(kept := part[part.isfinite()].double()))

    parts = [(len(part), float(part.sum()), float(part.min()), float(part.max())) for part in finite()]
    own = [len(values), int(values.isnan().sum()), sum(p[0] for p in parts), sum(p[1] for p in parts)]
    own += [min((p[2] for p in parts), default=math.inf), max((p[3] for p in parts), default=-math.inf)]
    totals, nans, finites, sums, lows, highs = zip(*group.gather(own), strict=True)
    count, kept = int(sum(totals)), int(sum(finites))
    low, high, mean = (min(lows), max(highs), sum(sums) / kept) if kept else (0.0, 0.0, 0.0)
    spread = torch.zeros(BINS + 1, dtype=torch.float64)  # The histogram, then the sum of squares.
    for part in finite():
        spread += torch.cat([part.histc(BINS, low, high), ((part - mean) ** 2).sum()[None]])
    *histogram, squares = map(sum, zip(*group.gather(spread.tolist()), strict=True))
    deviation = math.sqrt(squares / max(kept, 1))
    return TensorStats(
        count, int(sum(nans)), count - kept - int(sum(nans)), low, high, mean, deviation, [*map(int, histogram)]
    )


def lens(model: Any, ids: list[int], context: int, compiles: CompileLog) -> Tensor:
    """Logits [layers, vocabulary] at the last id, from a forward pass of its own that never sees the chat's cache.

    Each layer's state is written over the last layer's output, so the model's own norm, head and scaling finish it.
    """
    layers = decoder_layers(model)
    if layers is None:
        raise Failure("The logit lens cannot find this model's layers.")
    length = max(len(ids), len(layers))
    if model.device.type == "tpu":  # Few lengths, few compiles. Padding on the right cannot reach back.
        length = max(length, min(context, 2 ** math.ceil(math.log2(length))))
    place = torch.tensor([len(ids) - 1]).to(model.device)
    states: list[Tensor] = []

    def collect(_: Any, __: Any, output: Any) -> Any:
        hidden = output[0] if isinstance(output, tuple) else output
        states.append(hidden.index_select(-2, place))
        if len(states) < len(layers):
            return None
        hidden = torch.cat([*states, hidden[..., len(layers) :, :]], -2)
        return (hidden, *output[1:]) if isinstance(output, tuple) else hidden

    with ExitStack() as stack:
        stack.enter_context(compiles.expected("lens", f"{length} tokens", "The logit lens", only_if_any=True))
        for layer in layers:
            stack.enter_context(layer.register_forward_hook(collect))
        padded = torch.tensor([ids + [0] * (length - len(ids))]).to(model.device)
        first = torch.arange(len(layers)).to(model.device)
        logits: Tensor = model(input_ids=padded, use_cache=False, logits_to_keep=first).logits.cpu()
    return logits[0, : len(layers)].float()


def guesses(logits: Tensor, chosen_id: int, vocabulary: Vocabulary) -> list[LayerGuess]:
    logprobs = logits.log_softmax(-1)
    top = logprobs.topk(_LENS_ALTERNATIVES)
    return [
        LayerGuess(
            layer,
            [Alternative(id, logprob, vocabulary.text_of(id)) for id, logprob in zip(ids, values, strict=True)],
            float(logprobs[layer, chosen_id]),
        )
        for layer, (ids, values) in enumerate(zip(top.indices.tolist(), top.values.tolist(), strict=True))
    ]
