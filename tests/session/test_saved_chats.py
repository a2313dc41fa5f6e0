"""A chat remembers its settings, and a client writes back only what it has changed."""

import asyncio
import shutil

from tests.support.driving import ROOT, chatter, chatting, flags_for, tpuchat, tpuchat_json
from tests.support.piloting import using
from tpuchat import paths
from tpuchat.protocol.records import Turn
from tpuchat.store.history import History


async def saved_chat(**settings):
    session = chatter(**settings)
    session.tree.add_turns([Turn("user", "w9")])
    await session.change({})
    return session.conversation.chat


def continued(**settings):
    (session := chatter(**settings)).chats.continue_latest()
    return session.settings


async def test_a_chat_that_is_deleted_from_a_shell_stays_deleted(warm):
    async with using(**warm) as user:
        await user.say("w9")
        await asyncio.to_thread(tpuchat, "history", "delete", user.session.conversation.chat.id)
        await user.say("w10")
        await user.sees("It has been deleted from the history.")
    assert History().rows("SELECT id FROM chats UNION ALL SELECT id FROM messages") == []


async def test_a_turn_added_beside_an_idle_app_stays_on_the_shown_branch(warm):
    async with using(**warm) as user:
        await user.say("w9")
        ask = ["ask", "w10", "--continue", "--keep", "--top-k=3"]
        chat_id = (await asyncio.to_thread(tpuchat_json, *ask))["chat_id"]
        await user.session.change({"temperature": 0.9})
    messages = tpuchat_json("history", "show", chat_id)["messages"]
    assert ([message["content"] for message in messages[::2]], len(messages)) == (["w9", "w10"], 4)
    assert (continued().sampling.temperature, continued().sampling.top_k) == (0.9, 3)


async def test_a_continued_chat_has_its_settings_under_this_runs_and_over_the_configs():
    await saved_chat(model="team/model", context=512, tp=2, temperature=0.9, top_k=3, stop=["w7"])
    paths.config_file().write_text("temperature = 0.1\ntop_p = 0.5")
    settings = continued(top_k=9)
    assert (settings.engine.model, settings.engine.context, settings.engine.tp) == ("team/model", 512, 2)
    sampling = settings.sampling
    assert (sampling.temperature, sampling.top_k, sampling.top_p, sampling.stop) == (0.9, 9, 0.5, ("w7",))


async def test_another_model_does_not_inherit_the_engine_settings_of_a_chat():
    await saved_chat(model="team/model", adapter="team/lora", revision="v2", temperature=0.9)
    settings = continued(model="team/other")
    assert (settings.engine.adapter, settings.engine.revision, settings.sampling.temperature) == (None, None, 0.9)


async def test_a_chat_keeps_no_secret_and_no_permission_to_run_code():
    await saved_chat(
        model="team/model", trust_remote_code=True, kernels=True, watermark="green", watermark_keys=[918273]
    )
    assert (continued().engine.trust_remote_code, continued().engine.kernels) == (False, False)
    [(stored,)] = History().rows("SELECT settings FROM chats")
    assert ("green" in stored, "918273" in stored) == (True, False)


async def test_opening_a_chat_takes_on_its_sampling_and_names_the_model_that_it_does_not_load():
    chat = await saved_chat(model="team/model", temperature=0.9)
    session = chatter(model="team/other", top_k=3)
    session.chats.open(History().chat(chat.id))
    settings = session.settings
    assert (settings.engine.model, settings.sampling.temperature, settings.sampling.top_k) == ("team/other", 0.9, None)
    applied, not_applied = session.observer.notices
    assert ("temperature 0.9" in applied, "team/model" in not_applied) == (True, True)


async def test_a_chat_of_format_1_goes_on_and_from_then_on_remembers(warm):
    shutil.copy(ROOT / "tests/fixtures/history-format-1.db", paths.history_file())
    [before] = tpuchat_json("history", "list")
    tree = tpuchat_json("history", "show", before["id"])["tree"]
    tpuchat("ask", "w9", "--continue", "--keep", *flags_for(warm), "--max-new-tokens=3")
    assert tpuchat_json("history", "show", before["id"])["tree"][: len(tree)] == tree
    assert continued().sampling.max_new_tokens == 3


async def test_only_a_model_that_has_replied_is_offered_again(warm, tmp_path):
    async with chatting(**warm, max_new_tokens=1) as session:
        await session.say("w9")
    await saved_chat(model=str(tmp_path / "refused"))
    assert History().models() == [warm["model"]]
