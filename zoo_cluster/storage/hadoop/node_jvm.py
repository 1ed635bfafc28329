"""A node's JVM for its gateway. Whichever process of the node first needs it has it started, while the others wait.

It is a child of the fork server, so it outlives that process, counts against the node's memory, and ends with the node.
If it has died, the next caller starts another. It takes the executor's `java`, class path and system properties.
"""

import json
import os
import re
import socket
from contextlib import closing, suppress

from ...node import fork_client, fork_request
from ...node.credentials import token_file
from ...node.depot import locked
from ...node.disk import OUTPUT
from ...node.executor import EXECUTOR_PID, SPARK_FILES
from ...node.fork_request import ForkRequest
from ...node.linux import procs
from ...node.linux.node_dir import MARKER, write_private
from ...wire import codec, network
from ...wire.messages.storage import GatewayAddress, HadoopAccess
from .gateway import Session, frame_of, parse_address

FOLDER = "hadoop"
START_TIMEOUT_S = 120.0
# The heap starts small, and the serial collector lets it grow only if a connector's buffers need that.
JVM_OPTIONS = (
    *("-XX:+UseSerialGC", "-Xms32m", "-Xmn16m", "-Xmx512m", "-Xss512k", "-XX:+ExitOnOutOfMemoryError"),
    *("-XX:MinHeapFreeRatio=10", "-XX:MaxHeapFreeRatio=30"),
    *("-XX:CICompilerCount=2", "-XX:ReservedCodeCacheSize=64m", "-XX:CompressedClassSpaceSize=128m"),
    "-XX:-UsePerfData",  # a killed JVM would leave its file in /tmp
)
# Errors go to the node's log. The executor's own settings could have two JVMs rotate one file.
_LOGGING = {"log4j2.loggerContextFactory": "org.apache.logging.log4j.simple.SimpleLoggerContextFactory"}
_OF_EXECUTOR_ALONE = re.compile(r"com\.sun\.management\..*|log4j.*")
_ADDRESS_MARK = "address "
_MAIN_CLASS = re.compile(r"org\.apache\.spark\.[\w.]+")
_NEEDED_AT_LAUNCH = ("--add-opens=", "--add-exports=", "--enable-native-access=", "-Djava.library.path=")


def is_possible() -> bool:
    """Whether this process belongs to a node on an executor."""
    return EXECUTOR_PID in os.environ


def own_properties() -> dict[str, str]:
    """Returns what a node's gateway has in place of the driver's configuration."""
    scratch = os.path.join(os.environ[MARKER], "spill", FOLDER)
    return {
        "hadoop.tmp.dir": scratch,
        "fs.s3a.buffer.dir": scratch,
        "dfs.client.write.max-packets-in-flight": "8",  # 0.5 MB for each open file, and not 5
    }


def ensure_running(access: HadoopAccess, port_range: tuple[int, int] | None) -> GatewayAddress:
    folder = os.path.join(os.environ[MARKER], FOLDER)
    with suppress(FileExistsError):
        os.mkdir(folder, 0o700)
    record = os.path.join(folder, "address.json")
    with locked(folder):
        with suppress(FileNotFoundError, ConnectionError), open(record, "rb") as file:
            address: GatewayAddress = codec.from_plain(GatewayAddress, json.load(file))
            Session(address).close()
            return address
        ports = network.Ports(port_range)
        try:
            address = _start(folder, access, ports.take() if port_range else 0)
        finally:
            ports.release()
        write_private(record, json.dumps(codec.to_plain(address)).encode())
    return address


def _start(folder: str, access: HadoopAccess, port: int) -> GatewayAddress:
    source = os.path.join(folder, "Gateway.java")
    write_private(source, access.source.encode())
    executor = int(os.environ[EXECUTOR_PID])
    options = _options_of(executor)
    properties = dict(word[2:].partition("=")[::2] for word in options if word.startswith("-D"))
    properties = {name: value for name, value in properties.items() if not _OF_EXECUTOR_ALONE.fullmatch(name)}
    properties |= {**_LOGGING, "java.io.tmpdir": folder}
    command = [
        os.readlink(f"/proc/{executor}/exe"),
        *JVM_OPTIONS,
        *(word for word in options if word.startswith(_NEEDED_AT_LAUNCH)),
        *("org.codehaus.janino.SimpleCompiler", source, "Gateway", str(port), token_file(os.environ[MARKER])),
    ]
    variables = {b"CLASSPATH": os.fsencode(_class_path(executor, options, access.jars)), b"MALLOC_ARENA_MAX": b"2"}
    server = os.path.join(os.environ[MARKER], fork_request.SOCKET_NAME)
    request = fork_client.request_fork(server, "storage.hadoop.node_jvm", command, variables, [])
    with socket.socket(fileno=request.detach()) as link, closing(link.makefile("r")) as lines:
        link.settimeout(START_TIMEOUT_S)
        with suppress(OSError):
            lines.readline()  # the child has read its request
            link.sendall(frame_of(word for pair in properties.items() for word in pair))
            for line in lines:
                if line.startswith(_ADDRESS_MARK):  # a JVM may print warnings first
                    return parse_address(line.removeprefix(_ADDRESS_MARK))
    raise OSError(f"The JVM of Hadoop's gateway did not start on {network.host_name()}. See node.log in ctx.logs().")


def _options_of(pid: int) -> list[str]:
    """Returns a JVM's command up to its main class."""
    words = os.fsdecode(procs.read(pid, "cmdline")).split("\0")
    return words[: next(index for index, word in enumerate(words) if _MAIN_CLASS.fullmatch(word))]


def _class_path(executor: int, options: list[str], jars: list[str]) -> str:
    """Spark loads `--jars` and `--packages` with a class loader of its own, from the folder of its files."""
    if "-cp" in options:
        own = options[options.index("-cp") + 1]
    else:
        own = os.fsdecode(b"\0" + procs.read(executor, "environ")).partition("\0CLASSPATH=")[2].partition("\0")[0]
    return os.pathsep.join([own, "./*", f"{os.environ[SPARK_FILES]}/*", *jars])


def run(request: ForkRequest) -> None:
    """Becomes the JVM, in a child of the fork server. The link is its input and its output."""
    request.link.sendall(b"\n")
    os.setpgid(0, 0)  # so that the memory watchdog may end it, as it may a worker
    output = os.open(os.path.join(os.environ[MARKER], OUTPUT), os.O_WRONLY | os.O_APPEND)
    for target, descriptor in enumerate([request.link.fileno(), request.link.fileno(), output]):
        os.dup2(descriptor, target)
    os.chdir(f"/proc/{os.environ[EXECUTOR_PID]}/cwd")
    os.execvpe(request.argv[0], request.argv, {**os.environb, **request.env})
