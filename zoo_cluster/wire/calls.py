"""Requests and their replies. Every link that carries a request carries it this way."""

import typing
from typing import Any, Generic, NoReturn, Protocol, TypeVar

from . import codec, errors
from .codec import Message, Plain, ProtocolError
from .immutable import immutable

Result = TypeVar("Result")


class Request(Message, Generic[Result]):
    """A message that is answered. A subclass names the type of its result: `class GetStatus(Request[Snapshot])`."""

    def decode_result(self, plain: Any) -> Result:
        (result_type,) = typing.get_args(type(self).__orig_bases__[0])  # type: ignore[attr-defined]
        result: Result = codec.from_plain(result_type, plain)
        return result


class Requester(Protocol):
    """What answers a client's requests. Code that needs no more of a ClusterHandle takes this."""

    def request(self, request: Request[Result]) -> Result: ...


@immutable
class Call(Message):
    """A request on its way. It stays encoded, because each link has its own union of requests."""

    id: int
    request: Plain

    @classmethod
    def of(cls, call_id: int, request: Request[Any]) -> "Call":
        return cls(call_id, codec.encode(request))

    def open(self, expected: Any) -> Any:
        """Returns the request. Raises ProtocolError unless its type is in the union that is expected."""
        return codec.decode(expected, self.request)


@immutable
class Reply(Message):
    """The result of a call, or why there is none."""

    id: int
    result: Any = None
    error: str | None = None
    error_type: str = "ClusterError"  # a name in errors.py

    @classmethod
    def success(cls, call_id: int, result: object = None) -> "Reply":
        return cls(call_id, codec.to_plain(result))

    @classmethod
    def failure(cls, call_id: int, error: Exception | str) -> "Reply":
        if isinstance(error, errors.ClusterError):
            return cls(call_id, error=str(error), error_type=type(error).__name__)
        return cls(call_id, error=str(error))

    def result_of(self, request: Request[Result]) -> Result:
        """Returns the typed result, or raises the ClusterError that the other side met."""
        if self.error is not None:
            raise self._error_class()(self.error)
        return request.decode_result(self.result)

    def _error_class(self) -> type[errors.ClusterError]:
        named = getattr(errors, self.error_type, None)
        if isinstance(named, type) and issubclass(named, errors.ClusterError):
            return named
        return errors.ClusterError


def refuse(message: NoReturn) -> NoReturn:
    """Ends every `match` on messages. mypy proves that no known message reaches it."""
    raise ProtocolError(f"the message {type(message).__name__} is not expected here")
