"""The /serve command, which runs the endpoint on the app's own engine while the chat goes on."""

from typing import TYPE_CHECKING

from tpuchat.config.settings import Settings
from tpuchat.errors import BadInput

if TYPE_CHECKING:
    from tpuchat.tui.app import ChatApp


async def serve(app: "ChatApp", argument: str) -> None:
    """Start the endpoint if it is not running, and show its requests. `off` stops it."""
    from tpuchat.serve import address  # Imported here, so that they do not slow the app's start.
    from tpuchat.serve.endpoint import Endpoint

    if argument in ("off", "stop"):
        await _stop(app)
        return
    wanted = address.Address.parse(argument or address.DEFAULT)
    if app.endpoint is None:
        app.endpoint = Endpoint(wanted)
        app.endpoint.start(app.session, lambda: _for_requests(app.session.settings))
        listener = app.endpoint.listener
        app.chat.show_note(f"Serving at {listener.base_url}. `/serve off` stops it. {listener.warning}".strip())
    elif argument and wanted != app.endpoint.listener.address:
        raise BadInput(f"The endpoint is already at {app.endpoint.listener.base_url}.", "`/serve off` stops it.")
    await app.action_show_page("serve")


async def _stop(app: "ChatApp") -> None:
    if app.endpoint is None:
        raise BadInput("The endpoint is not running.", "/serve starts it.")
    endpoint, app.endpoint = app.endpoint, None
    await endpoint.stop()
    app.chat.show_note("The endpoint has stopped.")


def _for_requests(chat_settings: Settings) -> Settings:
    """Keep only the config file's settings and the template, so that a `/set` changes no other program's replies."""
    model_settings = {name: chat_settings.values[name] for name in ("model", "chat_template")}
    return Settings(chosen=model_settings, general=chat_settings.general, by_model=chat_settings.by_model)
