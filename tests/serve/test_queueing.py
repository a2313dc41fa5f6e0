"""How requests share the engine with each other and with a chat."""

import asyncio

import openai
import pytest
from msgspec.structs import replace

from tests.support import tiny
from tests.support.driving import finish_reasons, saved_replies
from tests.support.endpoints import serving_here
from tests.support.scripted import SETUP, ready, until
from tpuchat.config.settings import Settings
from tpuchat.protocol.options import EngineOptions
from tpuchat.serve import routes
from tpuchat.serve.errors import ApiError
from tpuchat.serve.served_model import ServedModel

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")
ENDLESS = {"model": "default", "prompt": "w9", "max_tokens": 16000}
SHORT = ENDLESS | {"max_tokens": 2}


def states(served):
    return [record.state for record in served.traffic.open]


@pytest.mark.parametrize("streams", [False, True])
async def test_a_client_that_disconnects_cancels_its_request_running_or_waiting(warm, streams, monkeypatch):
    reasons = finish_reasons(monkeypatch)

    async def request():
        async with await served.client.completions.create(**ENDLESS, stream=streams) as stream:
            async for _ in stream:
                pass

    async with serving_here(**warm) as served:
        tasks = [asyncio.create_task(request()) for _ in range(2)]
        await until(lambda: sorted(states(served)) == ["running", "waiting"])
        await until(lambda: any(record.completion_tokens for record in served.traffic.open))
        for task in tasks:
            task.cancel()
        await served.client.completions.create(**SHORT)
        await until(lambda: not served.traffic.open)
        assert sorted(record.state for record in served.traffic.ended) == ["cancelled", "cancelled", "done"]
    assert (reasons[-1], set(reasons[:-1])) == ("length", {"cancelled"})
    assert saved_replies() == []


async def test_a_message_goes_ahead_of_waiting_requests_and_a_full_queue_refuses(warm, monkeypatch):
    monkeypatch.setattr(routes, "MAX_OPEN_REQUESTS", 2)
    async with serving_here(**warm) as served:
        running = await served.client.completions.create(**ENDLESS, stream=True)
        waiting = asyncio.create_task(served.client.completions.create(**ENDLESS))
        await until(lambda: states(served) == ["running", "waiting"])
        with pytest.raises(openai.RateLimitError, match="queue is full"):
            await served.client.completions.create(**SHORT)

        await served.session.change({"max_new_tokens": 3})
        message = served.session.send("w10")
        await running.close()
        tiny.assert_greedy(await served.session.finished(message), warm["model"])
        assert not waiting.done()
        waiting.cancel()


async def test_clients_at_once_each_get_their_own_reply(warm):
    model, tokenizer = tiny.reference(warm["model"])

    async def client(number):
        prompt, leaves = tiny.ids(5, seed=number), number % 3 == 0
        request = {"model": "default", "prompt": prompt, "max_tokens": 16000 if leaves else 4, "stream": True}
        text = ""
        async with await served.client.completions.create(**request) as stream:
            async for chunk in stream:
                text += chunk.choices[0].text
                if leaves and len(text.split()) >= 4:
                    break
        assert text.split()[:4] == tokenizer.decode(tiny.greedy(model, prompt, 4)).split()

    async with serving_here(**warm) as served:
        await asyncio.gather(*map(client, range(32)))


@pytest.mark.slow
async def test_a_request_is_not_answered_by_a_model_that_was_loaded_while_it_waited(saved):
    async with serving_here(model=saved("llama"), context=16384) as served:
        running = await served.client.completions.create(**ENDLESS, stream=True)
        waiting = asyncio.create_task(served.client.completions.create(**SHORT))
        await until(lambda: states(served) == ["running", "waiting"])
        changing = asyncio.create_task(served.session.change({"model": saved("qwen3")}))
        await asyncio.sleep(0)  # The change is sent at its first step.
        await running.close()
        with pytest.raises(openai.InternalServerError, match="another model"):
            await waiting
        await changing
        assert (await served.client.completions.create(**SHORT)).model == saved("qwen3")


async def test_a_server_default_that_the_template_lacks_is_only_a_notice(warm):
    async with serving_here(**warm, thinking="off") as served:
        messages = [{"role": "user", "content": "w9"}]
        response = await served.client.chat.completions.create(model="default", messages=messages, max_tokens=1)
        assert "no thinking switch" in response.notices[0]


def test_with_an_adapter_loaded_its_base_is_another_model():
    loaded = replace(ready(EngineOptions(model="team/model")).loaded, setup=replace(SETUP, adapter="/runs/lora"))
    model = ServedModel(None, loaded, Settings)
    for name in ("/runs/lora", "lora", "default", None):
        model.require_named(name)
    with pytest.raises(ApiError, match="Ask for /runs/lora"):
        model.require_named("team/model")


async def test_stopping_gives_a_waiting_request_a_503(warm):
    async with serving_here(**warm) as served:
        running = await served.client.completions.create(**ENDLESS, stream=True)
        waiting = asyncio.create_task(served.client.completions.create(**SHORT))
        await until(lambda: states(served) == ["running", "waiting"])
        await served.endpoint.stop()
        with pytest.raises(openai.InternalServerError, match="has been stopped"):
            await waiting
        await running.close()
