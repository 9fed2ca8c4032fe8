from evals_core.limits import MIB
from evals_workers.broker.client import RedisClient
from evals_workers.broker.result_stream import (
    MAX_UNREAD_BYTES,
    BatchReply,
    ResultReader,
    ResultWriter,
)
from evals_workers.redis_address import RedisAddress


def test_writers_wait_for_reader_and_lose_no_reply(redis_server):
    client = RedisClient(RedisAddress.from_url(redis_server.url))
    reader = ResultReader(client, "t", on_entries=lambda: None, on_error=None)
    writers = {id: ResultWriter(client, id, on_error=None) for id in ("a", "b")}
    replies = [BatchReply(f"t:{number}", number, b"x" * (MIB // 4)) for number in range(60)]
    for writer in writers.values():
        writer.send_replies("t", replies)
        writer.run_step()
    assert redis_server.list_keys() == [], "only the run creates its stream"
    with client.create_pipeline() as pipeline:
        reader.renew_stream(pipeline)
        pipeline.execute()
    for writer in [*writers.values()] * 20:
        writer.run_step()
    stream_bytes = redis_server.client.memory_usage(client.keys.get_result_stream_key("t"), 0)
    assert MAX_UNREAD_BYTES < stream_bytes < 1.5 * MAX_UNREAD_BYTES
    assert all(writer.is_congested("t") for writer in writers.values())
    received = {id: [] for id in writers}
    while received != dict.fromkeys(writers, replies):
        redis_server.client.xadd(client.keys.get_result_stream_key("t"), {"alive": 1})
        reader.run_step()
        for worker_id, entry_replies in reader.take_entries():
            received[worker_id] += entry_replies
        for writer in writers.values():
            writer.run_step()
    assert not any(writer.list_unsent_batches() for writer in writers.values())
