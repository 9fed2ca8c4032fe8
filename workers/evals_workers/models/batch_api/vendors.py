"""The batch protocols of OpenAI and Anthropic."""

from datetime import datetime
from io import BytesIO

from aiohttp import MultipartWriter

from evals_core.serialization import encode_json
from evals_workers.models.apis.base import get_field
from evals_workers.models.batch_api.client import BatchClient, RemoteBatch, ResultLine
from evals_workers.models.failures import ProviderError
from evals_workers.models.messages import JsonObject

_OPENAI_TOKEN_KEY = "evalfleet_batch"
_OPENAI_FINAL_STATUSES = ("completed", "failed", "expired", "cancelled")
_OPENAI_UNANSWERED_CODES = ("batch_expired", "batch_cancelled")
# The input contains the cases, and is not needed once the batch has ended.
_OPENAI_INPUT_LIFETIME_SECONDS = 3 * 24 * 3600
_ANTHROPIC_STATUSES_BY_ERROR_TYPE = {
    "authentication_error": 401,
    "billing_error": 402,
    "permission_error": 403,
    "not_found_error": 404,
    "timeout_error": 504,
}


class OpenAiBatchClient(BatchClient):
    """The batches of `api: openai` and `api: responses`."""

    BATCHES_PATH, CURSOR_PARAMETER = "/batches", "after"

    async def prepare_submission(self, bodies_by_custom_id: dict[str, str]) -> bytes:
        endpoint, form = f"/v1{self.api.path}", MultipartWriter("form-data")
        lines = "".join(
            f'{{"custom_id":"{custom_id}","method":"POST","url":"{endpoint}","body":{body}}}\n'
            for custom_id, body in bodies_by_custom_id.items()
        )
        for name, value in (
            ("purpose", "batch"),
            ("expires_after[anchor]", "created_at"),
            ("expires_after[seconds]", str(_OPENAI_INPUT_LIFETIME_SECONDS)),
        ):
            form.append(value).set_content_disposition("form-data", quote_fields=False, name=name)
        part = form.append(BytesIO(lines.encode()))
        part.set_content_disposition("form-data", name="file", filename="requests.jsonl")
        file = await self.fetch_json("POST", "/files", form)
        fields = {"input_file_id": file["id"], "endpoint": endpoint, "completion_window": "24h"}
        return encode_json(fields | {"metadata": {_OPENAI_TOKEN_KEY: self.operation.token}})

    def parse_batch(self, fields: JsonObject) -> RemoteBatch:
        status, rejection = fields["status"], None
        file_ids = filter(None, [fields.get("output_file_id"), fields.get("error_file_id")])
        paths = [f"/files/{file_id}/content" for file_id in file_ids]
        if status == "failed" and not paths:
            errors = get_field(fields, "errors", "data") or ["the batch failed"]
            rejection = ProviderError(400, errors[0], {})
        return RemoteBatch(
            id=fields["id"],
            created_at=fields["created_at"],
            token=get_field(fields, "metadata", _OPENAI_TOKEN_KEY) or "",
            call_count=None,
            is_cancellable=status in ("validating", "in_progress"),
            result_paths=paths if status in _OPENAI_FINAL_STATUSES else None,
            rejection=rejection,
        )

    def parse_result_line(self, fields: JsonObject) -> ResultLine:
        custom_id, error = fields["custom_id"], fields.get("error")
        if response := fields.get("response"):
            return ResultLine(custom_id, response["status_code"], response["body"])
        if get_field(error, "code") in _OPENAI_UNANSWERED_CODES:
            return ResultLine(custom_id, None, None)
        status = ProviderError.from_embedded_error(error, {}).status
        return ResultLine(custom_id, status, {"error": error})


class AnthropicBatchClient(BatchClient):
    """The batches of `api: anthropic`."""

    BATCHES_PATH, CURSOR_PARAMETER = "/messages/batches", "after_id"

    async def prepare_submission(self, bodies_by_custom_id: dict[str, str]) -> bytes:
        requests = ",".join(
            f'{{"custom_id":"{custom_id}","params":{body}}}'
            for custom_id, body in bodies_by_custom_id.items()
        )
        return f'{{"requests":[{requests}]}}'.encode()

    def parse_batch(self, fields: JsonObject) -> RemoteBatch:
        status, path = fields["processing_status"], f"{self.BATCHES_PATH}/{fields['id']}/results"
        return RemoteBatch(
            id=fields["id"],
            created_at=datetime.fromisoformat(fields["created_at"]).timestamp(),
            token=None,
            call_count=sum(fields["request_counts"].values()),
            is_cancellable=status == "in_progress",
            result_paths=[path] if status == "ended" else None,
        )

    def parse_result_line(self, fields: JsonObject) -> ResultLine:
        custom_id, result = fields["custom_id"], fields["result"]
        if result["type"] == "succeeded":
            return ResultLine(custom_id, 200, result["message"])
        if result["type"] != "errored":
            return ResultLine(custom_id, None, None)
        error = result["error"]["error"]
        status = _ANTHROPIC_STATUSES_BY_ERROR_TYPE.get(error["type"])
        status = status or ProviderError.from_embedded_error(error, {}).status
        return ResultLine(custom_id, status, result["error"])


BATCH_CLIENTS: dict[str, type[BatchClient]] = {
    "openai": OpenAiBatchClient,
    "responses": OpenAiBatchClient,
    "anthropic": AnthropicBatchClient,
}
