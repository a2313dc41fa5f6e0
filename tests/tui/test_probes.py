"""The Activations screen and the Attention tab."""

import shutil

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.support.piloting import using
from tpuchat.plot import number


async def test_attention_follows_the_cursor_the_layer_and_the_head(warm):
    model = AutoModelForCausalLM.from_pretrained(warm["model"], attn_implementation="eager")
    async with using(size=(140, 40), **warm) as user:
        reply = await user.say("w9 w10")
        ids, start = reply.prompt_token_ids + reply.token_ids, len(reply.prompt_token_ids)
        weights = torch.cat(model(torch.tensor([ids]), output_attentions=True).attentions)  # [layers, heads, to, from]

        async def sees_weights(row, *texts):
            await user.sees(f"The first token has {row[0]:.1%}", f"{row[1:].max():.1%} ██████", *texts)

        await user.press("f5", "right", "shift+tab")
        await sees_weights(weights[:, :, start].mean((0, 1)), "Reply token 2 of 6", "Layer mean of all 2")
        await user.press("right", "up", "h", "h")
        await sees_weights(weights[1, 1, start + 1], "Layer 1 (0 to 1)", "Head 1 (0 to")
        await user.press("m", "tab")
        await user.sees("Token 3 of 6")
        await user.press("escape")
        await user.enter("/attention")
        await user.click("<end>")
        await sees_weights(weights[:, :, 2].mean((0, 1)), "Prompt token 4 of 5")


async def test_activations_are_of_a_text_or_else_of_the_chat(warm):
    async with using(**warm) as user:
        await user.enter("/activations")
        await user.sees("The quick brown fox", "the logits are finite")
        await user.press("escape")
        reply = await user.say("w9 w10")
        model = AutoModelForCausalLM.from_pretrained(warm["model"])
        output = model(torch.tensor([reply.prompt_token_ids]), output_hidden_states=True)
        first = output.hidden_states[1][0]
        await user.enter("/activations")
        figures = f"› 0 {number(first.norm(dim=-1).mean().item())} {number(first.abs().max().item())}"
        await user.sees("This chat's prompt · 5 tokens", figures, "◆")
        await user.press("down")
        await user.sees("model.layers.1")


async def test_the_nan_error_leads_to_the_module(saved, tmp_path):
    broken = shutil.copytree(saved("llama"), tmp_path / "broken")
    state = load_file(broken / "model.safetensors")
    state["model.layers.1.mlp.up_proj.weight"][0, 0] = torch.nan
    save_file(state, broken / "model.safetensors")
    async with using(model=str(broken), device="cpu", compile="never") as user:
        await user.enter("w9 w10 w11")
        await user.until(lambda: user.chat.prompt.text == "w9 w10 w11")  # The refused message has come back.
        await user.click("Show the activations")
        await user.sees("unsent message · 6 tokens", "gives a NaN is model.layers.1.mlp.up_proj.", "› 1 × × not finite")
