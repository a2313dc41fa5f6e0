import json

import pytest

from tests.support import tiny
from tests.support.driving import flags_for, saved_replies, tpuchat, tpuchat_json
from tpuchat import paths
from tpuchat.config.prompts import BadRecord, parse_records


def ask(warm, *arguments, **options):
    return tpuchat("ask", "--keep", "--max-new-tokens=3", *flags_for(warm), *arguments, **options)


def test_each_record_gets_a_line_in_order_and_a_bad_one_an_error(warm, tmp_path):
    lines = [
        '{"prompt": "w9", "id": 7, "temperature": 2}',
        '{"prompt": "w10',
        "",
        '{"question": "w11"}',
        json.dumps({"prompt": tiny.words(17000)}),
        '{"messages": [{"role": "system", "content": "w7"}, {"role": "user", "content": "w12"}]}',
    ]
    (file := tmp_path / "prompts.jsonl").write_text("\n".join(lines))
    done = ask(warm, "--prompts", file, "--json", status=2)
    found = list(map(json.loads, done.stdout.splitlines()))
    assert [one["where"] for one in found] == [f"line {number} of {file}" for number in (1, 2, 4, 5, 6)]
    assert ["error" in one for one in found] == [False, True, True, True, False]
    assert "line 2" in found[1]["error"]
    assert "context holds" in found[3]["error"]
    for one in (found[0], found[4]):
        assert one["token_ids"] == tiny.greedy(tiny.reference(warm["model"])[0], one["prompt_token_ids"], 3)
    assert found[0]["id"] == 7
    assert "the same settings: temperature" in done.stderr
    assert "3 of 5 prompts failed" in done.stderr
    assert not paths.history_file().exists()

    as_text = ask(warm, "--prompts", "-", stdin=b"w9\r\n\r\nw9\r\n").stdout
    assert as_text.splitlines() == [found[0]["text"]] * 2


@pytest.mark.parametrize(
    ("arguments", "content", "words"),
    [([], "", "is empty"), ([], '{"a": 1}\n{"b": 2}', "line 1"), (["w9"], "w9", "cannot be used with")],
)
def test_a_file_with_nothing_to_answer_starts_no_engine(tmp_path, arguments, content, words):
    (file := tmp_path / "prompts.txt").write_text(content)
    assert words in tpuchat("ask", "--prompts", file, *arguments, status=2).stderr
    assert not paths.lock_file().exists()


def test_a_notice_names_every_record_that_it_is_about(warm):
    done = ask(warm, "--prompts", "-", stdin=b"w9 <end>\nw9\nw10 <end>")
    assert "Line 1, line 3: The model reads <end>" in done.stderr


def test_a_broken_first_line_costs_only_that_line():
    records = parse_records('{"prompt": oops}\n{"prompt": "Hi"}\n', "a.jsonl")
    assert [isinstance(record, BadRecord) for record in records] == [True, False]


def test_no_save_reads_the_history_and_leaves_it_alone(warm):
    first = tpuchat_json("ask", "w9", "--keep", "--max-new-tokens=3", *flags_for(warm))
    second = json.loads(ask(warm, "w10", "--continue", "--no-save", "--json").stdout)
    said = first["prompt_token_ids"] + first["token_ids"]
    assert second["prompt_token_ids"][: len(said)] == said
    assert [reply.text for reply in saved_replies()] == [first["text"]]
