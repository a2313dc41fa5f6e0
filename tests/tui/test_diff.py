import shutil

import msgspec
from click.testing import CliRunner
from safetensors.torch import load_file, save_file

from tests.support import tiny
from tests.support.piloting import using
from tpuchat.cli import cli
from tpuchat.client import subcommand


async def run_in_this_process(command, operand, result_type, on_note):
    result = CliRunner().invoke(cli, [*command, "--json", "--", operand], catch_exceptions=False)
    return msgspec.json.decode(result.stdout, type=result_type)


async def test_the_map_shows_what_changed_from_the_current_model(warm, tmp_path, monkeypatch):
    monkeypatch.setattr(subcommand, "run", run_in_this_process)
    after = shutil.copytree(warm["model"], tmp_path / "tuned model")
    state = load_file(after / "model.safetensors")
    state["model.layers.1.mlp.up_proj.weight"] *= 1.5
    state["model.layers.0.mlp.down_proj.weight"] *= 1.25
    save_file(state, after / "model.safetensors")
    tiny.tokenizer("[b]{{ messages }}").save_pretrained(after)
    async with using(**warm) as user:
        await user.enter("/diff a b c")
        await user.sees("/diff needs one or two checkpoints.")
        await user.press("escape")
        await user.enter(f"/diff '{after}'")
        await user.sees("2 of 21 tensors changed", "model.layers.1.mlp.up_proj.weight 50%", "4,608 of 4,608 values")
        for keys, name in (["n"], "0.mlp.down_proj"), (["right", "down", "right"], "1.mlp.gate_proj"):
            await user.press(*keys)
            await user.until(lambda name=name: name in str(user.app.screen.query_one("#cell").content))
        await user.sees("gate_proj.weight unchanged")
        await user.click("▇▇▇")
        await user.sees("4,608 of 4,608 values", "Template (changed)")
        await user.press("shift+tab")
        await user.sees("+[b]{{ messages }}")
