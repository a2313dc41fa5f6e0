import openai
import pytest

from tests.support import tiny
from tests.support.endpoints import async_client
from tests.support.piloting import using


async def test_serve_shows_requests_while_the_chat_goes_on(warm):
    async with using(**warm, stop=["w"]) as user:
        await user.enter("/serve 0")
        await user.sees("Base URL", "ssh -N -L", "No request has come yet")
        endpoint = user.app.endpoint
        async with async_client(endpoint) as client:
            request = {"model": "default", "messages": [{"role": "user", "content": "w9 [b]w10"}], "max_tokens": 3}
            response = await client.chat.completions.create(**request)
            assert len(response.choices[0].message.content.split()) == 3  # The chat's stop string is the chat's alone.
            with pytest.raises(openai.BadRequestError):
                await client.chat.completions.create(**request, reasoning_effort="low")
            await user.sees("1 answered, 1 not answered", "w9 [b]w10", "refused", "cannot set thinking")
            assert endpoint.key.secret not in user.screen

            await user.press("escape")
            await user.enter("/set stop")
            await user.sees("serving", "back to its default")
            tiny.assert_greedy(await user.say("w11"), warm["model"])

            await user.enter("/serve")
            await user.sees("Requests")
            await user.press("q")
            await user.sees("The endpoint has stopped")
            with pytest.raises(openai.APIConnectionError):
                await client.models.list()


async def test_json_schema_is_a_setting_that_names_a_file(warm, tmp_path):
    (file := tmp_path / "my schema.json").write_text("{oops")
    async with using(**warm) as user:
        await user.enter(f'/set json_schema "{file}"')
        await user.sees("is not JSON at line 1")
        assert user.session.settings.sampling.json_schema is None
