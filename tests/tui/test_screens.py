"""The screens beside the chat."""

import pytest

from tests.support import tiny
from tests.support.piloting import using
from tests.tui.test_app import exchange
from tpuchat import themes


async def test_the_panel_stands_beside_a_wide_chat_and_f2_opens_the_chips_screen(warm):
    async with using(size=(140, 40), **warm) as user:
        await user.say("w9")
        await user.sees("Ready on the CPU", "╭ CPU", "not sharded", "First token", "Context")
        assert "Using CPU" not in user.screen
        await user.press("f2")
        await user.sees("weights", "Latest reply", "Esc Back")
        await user.press("f2")
        await user.enter("/panel")
        await user.until(lambda: "Latest reply" not in user.screen)


@pytest.mark.parametrize("theme", [*themes.load_all()[0], "NO_COLOR"])
async def test_the_quick_screens_open_in_every_theme(warm, theme, monkeypatch):
    if theme == "NO_COLOR":
        monkeypatch.setenv("NO_COLOR", "1")
    async with using(**warm, theme=None if theme == "NO_COLOR" else theme, turns=exchange("```py\nx\n```")) as user:
        await user.sees("Ready")
        for key, text in {
            "f1": "Recall",
            "f2": "Latest reply",
            "f5": "Tokenizer",
            "f6": "Running this plan",
            "f7": "top_k",
            "f9": "The engine's log",
        }.items():
            await user.press(key)
            await user.sees(text)
            await user.press("escape")
        await user.press("f7")
        cursor = user.app.screen.options.get_component_rich_style("option-list--option-highlighted")
        assert (cursor.bold, bool(cursor.underline)) == (True, theme in ("ansi", "NO_COLOR"))


async def test_history_is_searched_renamed_and_deleted(warm):
    async with using(**warm, turns=exchange("all about C++")) as user:
        await user.press("ctrl+f", *"zz")
        await user.sees("No chat matches.")
        await user.press("ctrl+u", *"c++")
        await user.sees("all about C++")
        await user.press("ctrl+o", *"Kept", "enter")
        await user.sees("Kept")
        await user.press("ctrl+x", "y")
        await user.sees("No chat matches.")
        assert user.session.history.chats() == []


@pytest.mark.slow
async def test_inspect_shows_the_tree_and_the_values_of_a_tensor(warm):
    async with using(**warm) as user:
        await user.press("f4")
        await user.sees("LlamaForCausalLM", "4, with 2 KV heads")
        await user.press("tab")
        await user.sees("layers.* ×2", "rowwise")
        await user.press(*"lm_h")
        await user.sees("lm_head.weight", "12.0K values")
        await user.press("enter")
        await user.sees(f"max {float(tiny.model('llama').lm_head.weight.max()):.4g}", "0 NaN")
        await user.press("tab", "tab", "tab")
        await user.sees("for m in messages")


@pytest.mark.slow
async def test_check_says_what_is_wrong_with_a_model_that_cannot_be_loaded(warm, tmp_path):
    broken = tiny.model("llama")
    broken.lm_head.weight[0, 0] = float("nan")
    broken.save_pretrained(tmp_path / "broken")
    async with using(**warm) as user:
        await user.enter(f"/check {tmp_path / 'broken'}")
        await user.sees("2 errors and 1 warning.", "✗ values NaN in 1 tensor: lm_head.weight", "no tokenizer files")


@pytest.mark.slow
async def test_the_doctor_is_a_screen(warm, hub):
    async with using(**warm) as user:
        await user.press("f8")
        await user.sees("✓ versions", "! hub", "$ unset HF_ENDPOINT")


@pytest.mark.slow
async def test_a_model_is_found_downloaded_and_switched_to_mid_chat(saved, hub):
    hub.add("team/other", saved("qwen3"))
    async with using(model=saved("llama")) as user:
        await user.say("w9")
        await user.press("f3", *"oth")
        await user.sees("team/other", "1.2K downloads")
        await user.press("ctrl+s")
        await user.sees("this host fits")
        await user.press("enter")
        await user.sees("model is now team/other")
        tiny.assert_greedy(await user.say("w10"), saved("qwen3"))


@pytest.mark.slow
async def test_an_adapter_is_added_and_deleted_mid_chat(saved, tmp_path):
    folder, adapted = tiny.save_adapter(tmp_path / "lora", saved("llama"))
    async with using(model=saved("llama")) as user:
        await user.enter(f"/adapter {folder}")
        await user.sees("adapter is now")
        reply = await user.say("w9")
        assert reply.token_ids == tiny.greedy(adapted, reply.prompt_token_ids, 6)
        await user.sees("llama + lora")
        await user.enter("/adapter delete lora")
        await user.sees("lora was removed from the list")
        await user.enter("/continue")
        await user.sees("written with another adapter")
        tiny.assert_greedy(await user.say("w10"), saved("llama"))
