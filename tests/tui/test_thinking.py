"""`/think`, its mark in the status line, and the other template settings in the app."""

from tests.support import tiny
from tests.support.piloting import using
from tpuchat.protocol.records import Turn
from tpuchat.session import archive


async def test_the_mark_shows_what_the_template_made_of_the_setting(warm, tmp_path):
    (tmp_path / "my.jinja").write_text(tiny.TEMPLATE + "{{ ' w20' if thinking }} {{ extra[0] }}")
    async with using(**warm) as user:
        await user.enter("/think on")
        await user.sees("think on │")
        await user.say("w9")
        await user.sees("no thinking switch", "! think n/a │")
        await user.enter(f"/set chat_template {tmp_path / 'mine.jinja'}")
        await user.sees("Cannot read")
        await user.enter(f'/set chat_template "{tmp_path / "my.jinja"}"')
        await user.enter('/set template_arg extra=["w21"]')
        await user.sees('template_args is now extra=["w21"]')
        assert (await user.say("w9")).prompt_token_ids[-2:] == [20, 21]
        await user.sees("think on │")
        await user.enter("/think default")
        await user.until(lambda: "think" not in user.screen.splitlines()[-1])


async def test_a_message_without_tokens_is_continued_from_its_text(warm):
    async with using(**warm, turns=[Turn("user", "w9"), Turn("assistant", "w10")]) as user:
        await user.enter("/continue")
        await user.until(lambda: len(user.session.conversation.branch) == 3)
        assert (await user.reply()).prompt_token_ids == [3, 9, 1, 4, 10]
        exported = archive.to_archive(user.session.conversation).messages
        assert [turn.content for turn in exported] == ["w9", "w10" + (await user.reply()).text]
