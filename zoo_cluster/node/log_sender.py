"""The agent's sending of its node's logs to the controller: a trickle all along, more when asked, and at a failure."""

from collections.abc import Callable

from ..wire.calls import Reply
from ..wire.messages.agent import FindWorker, LogTail, ReadLogs, WorkerNews
from .disk import EXPLAIN_FAILURES, DiskWorker, Logs, ReadLimit
from .link import Link
from .linux.node_dir import NodeDir
from .worker_journal import JournalReader

KIB = 2**10
MIB = 2**20
STREAM_LIMIT = ReadLimit(2 * KIB, 8 * KIB, name_prefixes=(*EXPLAIN_FAILURES, "worker-"))
REQUEST_LIMIT = ReadLimit(256 * KIB, 2 * MIB)
LAST_OUTPUT_LIMIT = ReadLimit(16 * KIB, 128 * KIB)
KEPT_LAST_OUTPUT_LIMIT = ReadLimit(MIB, 2 * MIB)  # with the setting log_dir
STREAMED_WORKER_CHARS = 8 * KIB
LAST_WORKER_CHARS = 512 * KIB
FINAL_READ_TIMEOUT_S = 5.0

Output = tuple[LogTail, WorkerNews]


class LogSender:
    """Reads on a disk thread and sends on the loop, so that a stalled disk does not silence the agent."""

    def __init__(self, node_dir: NodeDir, link: Link, reader: DiskWorker, keep_logs: bool) -> None:
        self._logs = Logs(node_dir)
        self._journals = JournalReader(node_dir.path)
        self._link = link
        self._reader = reader
        self._last_output_limit = KEPT_LAST_OUTPUT_LIMIT if keep_logs else LAST_OUTPUT_LIMIT
        self._streamed_offsets: dict[str, int] = {}  # only the reader's thread uses these

    def stream(self) -> None:
        """Sends what is new, so that the driver has something to show if this host vanishes."""
        if self._link.has_room and not self._reader.is_behind:
            self._reader.call(self._read_news, self._send)

    def answer(self, call_id: int, request: ReadLogs | FindWorker) -> None:
        def read() -> object:
            if isinstance(request, FindWorker):
                return self._journals.find(request.query)
            return self._logs.read(request.offsets, REQUEST_LIMIT)

        def on_result(result: object) -> None:
            self._link.send(Reply.success(call_id, result))

        def on_error(error: OSError) -> None:
            self._link.send(Reply.failure(call_id, error))

        self._reader.call(read, on_result, on_error)

    def send_last_output(self, on_sent: Callable[[], None]) -> None:
        """Sends the end of every log, to explain a failure."""

        def send(output: Output) -> None:
            self._send(output)
            on_sent()

        self._reader.call(self._read_last_output, send)

    def finish(self) -> None:
        """Sends the last output once the loop has ended, and ends the reader's thread."""
        outputs: list[Output] = []
        self._reader.submit(lambda: outputs.append(self._read_last_output()))
        self._reader.stop()
        if self._reader.join(FINAL_READ_TIMEOUT_S) and outputs:
            self._send(outputs[0])

    def _read_news(self) -> Output:
        chunk = self._logs.read(self._streamed_offsets, STREAM_LIMIT)
        self._streamed_offsets = chunk.offsets
        return LogTail(chunk.files, complete=False), WorkerNews(self._journals.news(STREAMED_WORKER_CHARS))

    def _read_last_output(self) -> Output:
        self._streamed_offsets = {}  # the next start of Ray writes new files with the same names
        files = self._logs.read({}, self._last_output_limit).files
        return LogTail(files, complete=True), WorkerNews(self._journals.last_words(LAST_WORKER_CHARS))

    def _send(self, output: Output) -> None:
        tail, workers = output
        if tail.files or tail.complete:
            self._link.send(tail)
        if workers.records:
            self._link.send(workers)
