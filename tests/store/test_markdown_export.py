"""In a Markdown export, no text swallows the turns after it."""

import pytest
from markdown_it import MarkdownIt

from tests.store.test_history import saved_chat
from tpuchat.protocol.records import Reply
from tpuchat.session import archive
from tpuchat.store.history import History


@pytest.mark.parametrize(
    ("text", "end"),
    [
        ("```python\nx = 1", "\n```"),
        ("```\nx\n", "```"),
        ("~~~~\n```\nx\n~~~", "\n~~~~"),
        ("````md\n```\nx\n```", "\n````"),
        ("<!-- a note", "\n-->"),
        ("<SCRIPT>\nx", "\n</script>"),
        ("<?php\necho 1;", "\n?>"),
        ("```\nx\n```", ""),
        ("Type ``` to begin.", ""),
        ("    ```", ""),
        ("- a\n  ```\n  x", ""),
        ("> ```\n> x", ""),
        ("<div>\nx", ""),
    ],
)
def test_a_block_is_closed_only_if_it_would_stay_open(text, end):
    conversation = saved_chat(History(), "first", text)
    conversation.chat.system = text
    answer = conversation.add("assistant", "", conversation.chat.leaf_id)
    conversation.set_reply(answer, Reply(text=text, reasoning=text, finish_reason="length"))
    conversation.add("user", "last", answer.id)
    exported = archive.to_markdown(conversation)
    assert exported.count(f"\n\n{text}{end}\n\n") == 4
    html = MarkdownIt().render(exported)
    assert html.count("<h2>") == 5
    assert html.endswith("<p>last</p>\n")
