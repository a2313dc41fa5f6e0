"""Turning texts and chats into tokens, and choosing the tokens whose loss counts."""

from functools import cached_property

from msgspec.structs import replace

from tpuchat.engine.inspect.tokens import TokenDecoder
from tpuchat.engine.text import reply_format, template_settings, workarounds
from tpuchat.engine.text.chat_template import PromptBuilder, common_prefix_len, whole_messages
from tpuchat.engine.text.jinja_template import ChatTemplate
from tpuchat.engine.text.vocabulary import Vocabulary
from tpuchat.errors import BadInput
from tpuchat.protocol.messages import Generate
from tpuchat.protocol.queries import Document, Encode, Encoded
from tpuchat.protocol.records import Turn

_STAND_INS = ("7", "x")  # An answer may begin or end like one of these, but not like both.
_LONGEST_ENDING = 3  # In tokens. White space or a closing tag may come before the token that ends a turn.


class Encoder:
    """Encodes the documents of one query."""

    def __init__(self, query: Encode, vocabulary: Vocabulary, context: int) -> None:
        self._query, self._vocabulary, self._context = query, vocabulary, context
        self._decoder = TokenDecoder(vocabulary)

    def encode(self, document: Document) -> Encoded:
        if isinstance(document.content, str):
            return self._text(document.content)
        if self._query.as_prompts:
            return self._prompt(document.content)
        try:
            return self._chat(document.content)
        except BadInput as error:
            cause = f"The chat in {document.where} cannot be scored. {error.problem.cause}"
            raise BadInput(cause, "Give a template with --chat-template FILE, or score records with `text`.") from error

    def _text(self, text: str) -> Encoded:
        ids = self._vocabulary.tokenizer.encode(text, verbose=False)
        size = len(text.encode()) - self._size_of(ids[:1]) if len(ids) > 1 else 0
        return self._encoded(ids, list(range(1, len(ids))), size, [])

    def _prompt(self, turns: list[Turn]) -> Encoded:
        template, _, notices = self._configured
        prompt = PromptBuilder(self._vocabulary, template, self._context).build(turns, reply_room=1)
        return self._encoded(prompt.ids, [], 0, notices + prompt.notices)

    def _chat(self, turns: list[Turn]) -> Encoded:
        template, _, notices = self._configured
        if template is None:
            raise BadInput("The model has no chat template.")
        turns, _, changes = workarounds.acceptable(template, whole_messages(turns), for_reply=False)
        ids = self._ids(template, turns)
        answers = (index for index, turn in enumerate(turns) if turn.role == "assistant")
        scored = sorted({position for index in answers for position in self._answer(template, turns, index, ids)})
        return self._encoded(ids, scored, self._size_of([ids[position] for position in scored]), notices + changes)

    def _answer(self, template: ChatTemplate, turns: list[Turn], index: int, ids: list[int]) -> range:
        """The positions of one answer, with its reasoning and, unless it was cut short, the token that ends its turn.

        Few templates mark their answers, so these are the tokens that change when the answer is replaced by another.
        """
        turn, start, end = turns[index], len(ids), 0
        for stand_in in _STAND_INS:
            content = "" if turn.cut_short and not turn.content else stand_in  # It may have stopped while reasoning.
            answer = replace(turn, content=content, reasoning=turn.reasoning and stand_in)
            other = self._ids(template, [*turns[:index], answer, *turns[index + 1 :]])
            if other != ids:
                start = min(start, common_prefix_len(ids, other))
                end = max(end, len(ids) - common_prefix_len(ids[::-1], other[::-1]))
        if not end:  # The template leaves this answer out.
            return range(0)
        ending = 0 if turn.cut_short else self._length_of_ending(ids[end : end + _LONGEST_ENDING])
        return range(max(start, 1), end + ending)

    def _length_of_ending(self, following: list[int]) -> int:
        """Count the tokens after an answer up to its end of turn, or failing that up to the first added token."""
        vocabulary, markers = self._vocabulary, []
        for count, token in enumerate(following, 1):
            if token in self._ends_of_turn:
                return count
            if token in vocabulary.added_ids:
                markers.append(count)
            elif vocabulary.text_of(token).strip():
                break
        return min(markers, default=0)

    def _ids(self, template: ChatTemplate, turns: list[Turn]) -> list[int]:
        if self._vocabulary.sanitizes:
            return template.sanitized_ids(turns, for_reply=False)
        return self._vocabulary.encode(template.render(turns, for_reply=False))

    def _size_of(self, ids: list[int]) -> int:
        """Count the UTF-8 bytes of these tokens' text. Special tokens have none."""
        return sum(len(self._decoder.bytes_of(id)) for id in ids if id not in self._vocabulary.special_ids)

    def _encoded(self, ids: list[int], scored: list[int], size: int, notices: list[str]) -> Encoded:
        starts_with_bos = ids[:1] == [self._vocabulary.tokenizer.bos_token_id] and self._adds_bos
        return Encoded(ids, self._decoder.texts_of(ids), scored, size, starts_with_bos, notices)

    @cached_property
    def _adds_bos(self) -> bool:
        """Whether every text gets a BOS. Some tokenizers give that name to the template's start of a turn."""
        tokenizer = self._vocabulary.tokenizer
        return bool(tokenizer.encode("")[:1] == [tokenizer.bos_token_id])

    @cached_property
    def _configured(self) -> template_settings.Configured:
        query = self._query
        request = Generate("", [], 0, raw=query.raw, templating=query.templating, template_source=query.template_source)
        return template_settings.configure(request, self._vocabulary.tokenizer)

    @cached_property
    def _ends_of_turn(self) -> set[int | None]:
        template = self._configured.template
        assert template
        return {*self._vocabulary.eos_ids, reply_format.of_template(template, self._vocabulary).end_of_turn_id}
