"""Remote calls between two processes, as lines of JSON on a pair of pipes.

Values that `value_codec` supports are copied. Any other object stays in its process, and the peer
receives a `RemoteProxy` for it.
"""

import json
import operator
import os
from _thread import RLock
from collections.abc import Callable, Set
from contextlib import redirect_stdout
from importlib import import_module
from io import StringIO
from types import CoroutineType
from typing import Any

from evals_workers.sandbox.guest.value_codec import decode_value, encode_value

_MAX_MESSAGE_BYTES = 64 * 1024 * 1024
_ROOT_OBJECT_ID = 0
_MUTABLE_CONTAINER_TYPES = (list, dict, set)

type RequestFilter = Callable[[str, list[Any]], bool]
"""Returns whether the peer may request an operation with these arguments."""


def _to_builtin_value(target: Any) -> Any:
    """Return the built-in equal of an object such as an IntEnum or a dict's keys, else None."""
    if isinstance(target, str):
        return "".join(target)
    if isinstance(target, Set):
        return set(target)
    base_types: tuple[Any, ...] = (int, float, list, tuple, dict)
    return next((base(target) for base in base_types if isinstance(target, base)), None)


def _get_package_name(target: Any) -> str:
    return type(target).__module__.partition(".")[0]


_OPERATOR_NAMES = ("call", "getitem", "setitem", "delitem", "contains", "neg", "mul", "truediv")
# A proxy forwards these only if both operands are in the peer. An object that received the
# expected value could claim to equal it, or to differ from it by zero.
_SAME_PROCESS_OPERATIONS = ("eq", "lt", "le", "gt", "ge", "add", "sub")
# The operations for which `RemoteProxy` gets a generated special method.
_PROXIED_OPERATIONS: dict[str, Callable[..., Any]] = {
    **{builtin.__name__: builtin for builtin in (setattr, iter, next, len, bool, str, repr, hash)},
    **{name: getattr(operator, name) for name in (*_OPERATOR_NAMES, *_SAME_PROCESS_OPERATIONS)},
    "enter": lambda target: target.__enter__(),
}
_OPERATIONS: dict[str, Callable[..., Any]] = _PROXIED_OPERATIONS | {
    "to_builtin": _to_builtin_value,
    "package": _get_package_name,
    "getattr": getattr,
    "isinstance": isinstance,
    "await": lambda target: import_module("asyncio").run(target),
    "exit": lambda target: target.__exit__(None, None, None),
}


class RpcConnectionError(BaseException):
    """The peer exited or violated the protocol. Not an Exception, so that tests cannot catch it."""


class RpcConnection:
    """One end of a connection. While it waits for a response, it serves the peer's requests.

    A request that `is_request_allowed` rejects breaks the connection. `root` is the
    object that the peer gets from `remote_root`.
    """

    def __init__(
        self, read_fd: int, write_fd: int, is_request_allowed: RequestFilter, root: object = None
    ) -> None:
        self.is_broken = False
        self.request_count = 0
        self._reader, self._writer = os.fdopen(read_fd, "rb"), os.fdopen(write_fd, "wb")
        self._is_request_allowed = is_request_allowed
        self._request_lock = RLock()
        self._exported_objects: dict[int, Any] = {_ROOT_OBJECT_ID: root}
        self._proxies: dict[int, RemoteProxy] = {}

    @property
    def remote_root(self) -> Any:
        return self._resolve_reference("sender", _ROOT_OBJECT_ID)

    def call_remote(self, operation: str, /, *args: Any, **kwargs: Any) -> Any:
        """Run `operation` in the peer, and replay its output, mutations and exception here."""
        self.request_count += 1
        with self._request_lock:
            self._send_message("request", operation, self._encode_value([list(args), kwargs]))
            has_failed, result, mutated_args, stdout = self.serve_until_response()
        print(stdout, end="")
        for index, contents in mutated_args.items():
            _replace_contents(args[index], contents)
        if not has_failed:
            return result
        error_type, error_args = result
        if error_type is StopIteration and operation != "next":
            error_type = RuntimeError  # StopIteration would silently end the caller's loop
        error = error_type.__new__(error_type, *error_args)
        if isinstance(error, SyntaxError):  # it formats `msg`, which only `__init__` sets
            error.msg = " ".join(map(str, error_args))
        raise error

    def list_remote_packages(self) -> set[str]:
        """Return the packages that define the classes of the peer's objects that have a proxy."""
        return {self.call_remote("package", proxy) for proxy in list(self._proxies.values())}

    def list_exported_packages(self) -> set[str]:
        """Return the packages that define the classes of the objects that the peer can access."""
        return set(map(_get_package_name, self._exported_objects.values()))

    def serve_until_response(self) -> Any:
        """Serve the peer's requests until a response arrives, and return that response."""
        while True:
            try:
                kind, operation, encoded = json.loads(self._reader.readline(_MAX_MESSAGE_BYTES))
                body = decode_value(encoded, self._resolve_reference)
                if kind != "request":
                    return _validate_response(*body)
                args, kwargs = body
                if not self._is_request_allowed(operation, args):
                    raise PermissionError(operation)
            except Exception:
                self.is_broken = True
                raise RpcConnectionError from None
            # `encoded` is ["list", ["list", *encoded_args], encoded_kwargs].
            response = self._handle_request(operation, args, kwargs, encoded[1][1:])
            self._send_message("response", None, response)

    def _handle_request(
        self, operation: str, args: list[Any], kwargs: Any, encoded_args: list[Any]
    ) -> Any:
        try:
            with redirect_stdout(StringIO()) as stdout:
                result = _OPERATIONS[operation](*args, **kwargs)
            mutated_args = {
                index: argument
                for index, argument in enumerate(args)
                if type(argument) in _MUTABLE_CONTAINER_TYPES
                and self._encode_value(argument) != encoded_args[index]
            }
            return self._encode_value([False, result, mutated_args, stdout.getvalue()])
        except Exception as error:
            has_scalar_args = all(isinstance(value, str | int | float) for value in error.args)
            error_args = error.args if has_scalar_args else (str(error),)
            return self._encode_value([True, (type(error), error_args), {}, ""])

    def _send_message(self, *message: Any) -> None:
        try:
            self._writer.write(json.dumps(message).encode() + b"\n")
            self._writer.flush()
        except OSError:
            self.is_broken = True
            raise RpcConnectionError from None

    def _encode_value(self, value: Any) -> Any:
        return encode_value(value, self._encode_reference)

    def _encode_reference(self, value: Any) -> Any:
        """Return `[tag, object id]`. A "sender" or "coroutine" object is in this process."""
        if type(value) is RemoteProxy:
            return ["receiver", value._rpc_object_id]
        self._exported_objects[id(value)] = value
        return ["coroutine" if type(value) is CoroutineType else "sender", id(value)]

    def _resolve_reference(self, tag: str, object_id: int) -> Any:
        if tag == "receiver":
            return self._exported_objects[object_id]
        proxy = self._proxies.setdefault(object_id, RemoteProxy(self, object_id))
        return self._await_remote(proxy) if tag == "coroutine" else proxy

    async def _await_remote(self, proxy: RemoteProxy) -> Any:
        return self.call_remote("await", proxy)


def _validate_response(has_failed: Any, result: Any, mutated_args: Any, stdout: Any) -> Any:
    if has_failed and not (type(result[0]) is type and issubclass(result[0], Exception)):
        raise TypeError("the error type in a response must be a subclass of Exception")
    return has_failed, result, mutated_args, stdout


def _replace_contents(container: Any, contents: Any) -> None:
    """Apply to `container` the mutation that the peer made to its copy."""
    if type(container) in _MUTABLE_CONTAINER_TYPES and type(contents) is type(container):
        container.clear()
        (container.extend if type(contents) is list else container.update)(contents)


class RemoteProxy:
    """Forwards operations to an object in the peer process."""

    # Prefixed, because they hide the remote attributes of the same names.
    _rpc_connection: RpcConnection
    _rpc_object_id: int

    def __init__(self, connection: RpcConnection, object_id: int) -> None:
        vars(self).update(_rpc_connection=connection, _rpc_object_id=object_id)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name not in ("__name__", "__doc__"):
            raise AttributeError(name)
        return self._rpc_connection.call_remote("getattr", self, name)

    def __instancecheck__(self, value: object) -> bool:
        is_proxy = type(value) is RemoteProxy
        return is_proxy and self._rpc_connection.call_remote("isinstance", value, self) is True

    def __exit__(self, *_: object) -> None:
        self._rpc_connection.call_remote("exit", self)


def _make_proxy_method(operation: str) -> Callable[..., Any]:
    def forward_call(self: RemoteProxy, /, *args: Any, **kwargs: Any) -> Any:
        if operation in _SAME_PROCESS_OPERATIONS and type(args[0]) is not RemoteProxy:
            local_value = self._rpc_connection.call_remote("to_builtin", self)
            is_copied = local_value is not None and type(local_value) is not RemoteProxy
            return _OPERATIONS[operation](local_value, *args) if is_copied else NotImplemented
        return self._rpc_connection.call_remote(operation, self, *args, **kwargs)

    return forward_call


for _operation in _PROXIED_OPERATIONS:
    setattr(RemoteProxy, f"__{_operation}__", _make_proxy_method(_operation))
