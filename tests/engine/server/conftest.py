import asyncio

import uvloop


def pytest_asyncio_loop_factories(item):
    """The front's own tests use the event loop that it runs on. The others run clients, which use asyncio's."""
    if item.path.name == "test_front.py":
        return {"uvloop": uvloop.new_event_loop}
    return {"asyncio": asyncio.new_event_loop}
