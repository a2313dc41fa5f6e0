"""One engine and several clients, or none."""

import asyncio
import socket
import stat
import threading

import pytest

from tests.support import tiny
from tests.support.driving import chatter, chatting, flags_for, tpuchat, tpuchat_json, wait_for
from tpuchat import paths
from tpuchat.client import process
from tpuchat.protocol import wire
from tpuchat.protocol.messages import Hello
from tpuchat.store.history import History


async def test_two_clients_take_turns_and_get_their_own_replies(warm):
    async with chatting(**warm, max_new_tokens=30) as one, chatting(**warm, max_new_tokens=30) as other:
        replies = await asyncio.gather(one.say("w9"), other.say("w10"))
    assert [reply.prompt_token_ids[1] for reply in replies] == [9, 10]
    for reply in replies:
        tiny.assert_greedy(reply, warm["model"])


async def test_an_engine_in_use_is_never_replaced_unasked(warm, saved):
    async with chatting(**warm) as chat:
        await chat.ready()
        pid = process.running_pid()
        failed = await asyncio.to_thread(tpuchat, "ask", "w9", *flags_for(warm | {"model": saved("qwen3")}), status=1)
        assert "in use by another client" in failed.stderr
        assert process.running_pid() == pid


async def test_a_client_that_returns_gets_the_whole_reply_while_it_streams(warm):
    async with chatting(**warm) as first:
        message = first.send("w9")
        await first.until(lambda: len(first.conversation.reply(message).token_ids) > 3)
    seen = first.conversation.reply(message).token_ids
    second = chatter()
    second.chats.continue_latest()
    await second.start()
    message = second.conversation.branch[-1]
    await second.until(lambda: len(second.conversation.reply(message).token_ids) > len(seen) + 20)
    second.replies.cancel()
    reply = await second.finished(message)
    await second.close(keep=True)
    assert reply.token_ids[: len(seen)] == seen
    assert reply.text == tiny.tokenizer().decode(reply.token_ids, skip_special_tokens=True)


@pytest.mark.slow
async def test_with_no_client_the_engine_finishes_the_reply_saves_it_and_then_frees_its_chips(saved):
    async with chatting(keep=True, model=saved("llama"), max_new_tokens=300, keep_warm_minutes=0.02) as chat:
        message = chat.send("w9")
        await chat.until(lambda: chat.conversation.reply(message).token_ids)
    wait_for(lambda: process.running_pid() is None)
    reply = History().reply(message.id)
    assert (reply.finish_reason, len(reply.token_ids)) == ("length", 300)


def test_other_users_cannot_reach_the_socket(warm):
    assert [stat.S_IMODE(path.stat().st_mode) for path in (paths.socket_file(), paths.run_folder())] == [0o600, 0o700]


def test_an_engine_of_another_version_is_named_with_the_way_out():
    with socket.socket(socket.AF_UNIX) as listener, paths.socket_address() as address:
        listener.bind(address)
        listener.listen()

        def greet():
            with listener.accept()[0] as client:
                client.sendall(wire.frame(Hello("0.0.1/1", 1)))
                while client.recv(1000):
                    pass

        threading.Thread(target=greet, daemon=True).start()
        failed = tpuchat("ask", "hi", "-m", "team/any", status=1)
    assert "is version 0.0.1/1" in failed.stderr
    assert "tpuchat engine stop" in failed.stderr
    assert tpuchat_json("engine", "status")["running"] is False  # Only a stale socket is left.


async def test_a_client_that_only_follows_a_reply_does_not_end_it_by_leaving(warm):
    async with chatting(**warm) as owner:
        message = owner.send("w9")
        await owner.until(lambda: owner.conversation.reply(message).token_ids)
        async with chatting(**warm) as onlooker:
            onlooker.chats.continue_latest()
            await onlooker.until(lambda: onlooker.conversation.branch[-1].content and onlooker.engine.loaded)
            onlooker.chats.new()
        length = len(owner.conversation.reply(message).token_ids)
        await owner.until(lambda: len(owner.conversation.reply(message).token_ids) > length + 200 or not owner.replies)
        assert message in owner.replies
        owner.replies.cancel()
        await owner.finished(message)
