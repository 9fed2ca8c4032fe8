import asyncio

from evals_workers.broker.client import PipelinedRedisClient
from evals_workers.redis_address import RedisAddress


def test_command_waits_while_redis_is_full(redis_server):
    async def write_while_full():
        client = PipelinedRedisClient(RedisAddress.from_url(redis_server.url))
        redis_server.client.config_set("maxmemory", 1)
        write_task = asyncio.create_task(client.execute_command("SET", "key", "paid"))
        while "errorstat_OOM" not in redis_server.client.info("errorstats"):
            await asyncio.sleep(0.01)
        redis_server.client.config_set("maxmemory", 0)
        await write_task
        await client.close()

    asyncio.run(write_while_full())
    assert redis_server.client.get("key") == b"paid"
