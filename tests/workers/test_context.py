import asyncio

from evals_workers.context import ClientPool, get_call_context


class FakeClient:
    is_closed = False

    async def close(self):
        await asyncio.sleep(0)
        self.is_closed = True


def test_client_pool_shares_clients_by_loop_and_key_until_loop_shutdown():
    pool = ClientPool()

    async def get_client():
        client = pool.get_client("a", FakeClient)
        assert pool.get_client("a", FakeClient) is client
        assert pool.get_client("b", FakeClient) is not client
        assert not client.is_closed
        return client

    first_client, second_client = asyncio.run(get_client()), asyncio.run(get_client())
    assert first_client is not second_client
    assert first_client.is_closed
    assert second_client.is_closed


def test_calls_outside_run_share_clients_but_not_usage():
    first_call, second_call = get_call_context(), get_call_context()
    assert first_call.worker_context.client_pool is second_call.worker_context.client_pool
    assert first_call.usage is not second_call.usage
