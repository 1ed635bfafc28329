"""The agent's sending of its node's logs to the controller: a trickle all along, more when asked, and at a failure."""

from collections.abc import Callable
from functools import partial

from ..wire.calls import Reply
from ..wire.messages.agent import LogChunk, LogTail, ReadLogs
from .disk import EXPLAIN_FAILURES, DiskWorker, Logs, ReadLimit
from .link import Link
from .linux.node_dir import NodeDir

KIB = 2**10
MIB = 2**20
STREAM_LIMIT = ReadLimit(2 * KIB, 8 * KIB, name_prefixes=(*EXPLAIN_FAILURES, "worker-"))
REQUEST_LIMIT = ReadLimit(256 * KIB, 2 * MIB)
LAST_OUTPUT_LIMIT = ReadLimit(16 * KIB, 128 * KIB)
KEPT_LAST_OUTPUT_LIMIT = ReadLimit(MIB, 2 * MIB)  # with the setting log_dir
FINAL_READ_TIMEOUT_S = 5.0


class LogSender:
    """Reads on a disk thread and sends on the loop, so that a stalled disk does not silence the agent."""

    def __init__(self, node_dir: NodeDir, link: Link, reader: DiskWorker, keep_logs: bool) -> None:
        self._logs = Logs(node_dir)
        self._link = link
        self._reader = reader
        self._last_output_limit = KEPT_LAST_OUTPUT_LIMIT if keep_logs else LAST_OUTPUT_LIMIT
        self._streamed_offsets: dict[str, int] = {}  # only the reader's thread uses these

    def stream(self) -> None:
        """Sends what is new, so that the driver has something to show if this host vanishes."""
        if self._link.has_room and not self._reader.is_behind:
            self._reader.call(self._read_news, self._send_news)

    def answer(self, call_id: int, request: ReadLogs) -> None:
        def on_result(chunk: LogChunk) -> None:
            self._link.send(Reply.success(call_id, chunk))

        def on_error(error: OSError) -> None:
            self._link.send(Reply.failure(call_id, error))

        self._reader.call(partial(self._logs.read, request.offsets, REQUEST_LIMIT), on_result, on_error)

    def send_last_output(self, on_sent: Callable[[], None]) -> None:
        """Sends the end of every log, to explain a failure."""

        def send(tail: LogTail) -> None:
            self._link.send(tail)
            on_sent()

        self._reader.call(self._read_last_output, send)

    def finish(self) -> None:
        """Sends the last output once the loop has ended, and ends the reader's thread."""
        tails: list[LogTail] = []
        self._reader.submit(lambda: tails.append(self._read_last_output()))
        self._reader.stop()
        if self._reader.join(FINAL_READ_TIMEOUT_S) and tails:
            self._link.send(tails[0])

    def _read_news(self) -> dict[str, str]:
        chunk = self._logs.read(self._streamed_offsets, STREAM_LIMIT)
        self._streamed_offsets = chunk.offsets
        return chunk.files

    def _send_news(self, files: dict[str, str]) -> None:
        if files:
            self._link.send(LogTail(files, complete=False))

    def _read_last_output(self) -> LogTail:
        self._streamed_offsets = {}  # the next start of Ray writes new files with the same names
        return LogTail(self._logs.read({}, self._last_output_limit).files, complete=True)
