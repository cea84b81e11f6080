import pytest
from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer

from gateway.interfaces.proxy.routes import bypass_router_for_orders, mount
from gateway.protocol.actions import MAX_BODY_BYTES
from tests.interfaces.proxy.harness import StubNode


@pytest.fixture
async def node():
    node = await StubNode().start()
    yield node
    await node.stop()


@pytest.fixture
async def http(node):
    app = web.Application(client_max_size=MAX_BODY_BYTES)
    mount(app, node)
    async with TestClient(TestServer(app)) as client:
        bypass_router_for_orders(client.server.runner)
        yield client
