"""A source: it tells nodes what a program has, and sends the first copies of each parcel.

It runs on threads of the controller's process, so the nodes' imports go on while the user's code holds the GIL or sits
in a debugger. A client on another host runs one for its own files, which has no libraries.

Nodes know its secret, so the secret cannot be what names a path to read. Programs do that over a Unix socket, as they
do for plain paths (`storage/grants.py`).
"""

import errno
import os
import socket
import stat
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from ..node import parcels
from ..node.linux import procs
from ..node.parcels import Contents
from ..storage import disks, grants
from ..wire import codec
from ..wire.calls import refuse
from ..wire.channel import Channel
from ..wire.immutable import immutable
from ..wire.messages import environment as messages
from ..wire.messages.client import ClusterStopping, Copying, NodeEnded, Notice
from ..wire.messages.environment import Found, Inventory, Plan
from ..wire.messages.owner import DriverPython
from ..wire.snapshot import NodeLibraries
from ..wire.stream import Done, Failed, Patience, Stream, StreamServer
from ..wire.threaded_server import Server, ThreadedServer
from . import installed, own_files, plan
from .catalog import Catalog, Library
from .conda import Conda, CondaPackage
from .tracker import Tracker

SOCKET_USE = "environment"
LISTING_LIFE_S = 1.0  # all workers of a job ask for a module at about the same time
MAX_NAMED_DIFFERENCES = 8
_KEEPER_PATIENCES = (Patience(2.5), Patience(30.0))  # for its answer and for its clean-up, as with an agent


@immutable
class _Offer:
    label: str
    contents: Callable[[], Contents]
    library: tuple[str, str] | None = None  # its name and version


class Source:
    """`on_progress` and `on_advice` are called on any thread, and must not block."""

    def __init__(
        self,
        listener: socket.socket,
        secret: str,
        on_progress: Callable[[Copying], None],
        python: DriverPython | None = None,
        on_advice: Callable[[str], None] = lambda text: None,
    ) -> None:
        self._secret = secret
        self._python = python
        self._on_advice = on_advice
        self._tracker = Tracker(on_progress)
        self._offers: dict[str, _Offer] = {}
        self._contents: dict[str, Contents] = {}
        self._programs: dict[str, messages.Publish] = {}
        self._recently_found: dict[tuple[str, str], tuple[float, Found]] = {}
        self._listing = threading.Lock()
        self._planning = threading.Lock()
        self._catalog: Catalog | None = None
        self._plans: dict[str, tuple[Plan, plan.Mix]] = {}
        self._nodes: dict[str, NodeLibraries] = {}
        self._fetched_bytes: Counter[str] = Counter()  # by node
        self.fullest_depot_bytes = 0
        self._keepers: list[threading.Thread] = []
        self._is_ending = threading.Event()
        self._servers: list[Server] = [StreamServer(listener, secret, self._answer, "zoo_cluster-source")]
        self.port = self._servers[0].port

    def start(self) -> None:
        if self._python:
            local = grants.open_listener(self._secret, SOCKET_USE)
            self._servers.append(ThreadedServer(local, self._answer_program, "zoo_cluster-programs"))
        for server in self._servers:
            server.start()

    def close(self) -> None:
        """Returns when the executors that have no node have removed their copies too."""
        self._is_ending.set()
        for keeper in self._keepers:
            keeper.join()
        for server in self._servers:
            server.close()

    def libraries_of(self, node_id: str) -> NodeLibraries | None:
        return self._nodes.get(node_id)

    def hear(self, notice: Notice) -> None:
        """Takes what the controller tells its clients."""
        if isinstance(notice, ClusterStopping):
            self._is_ending.set()
        elif isinstance(notice, NodeEnded):
            self._tracker.forget(notice.node.id)
            self._nodes.pop(notice.node.id, None)

    # What programs ask.

    def take(self, request: messages.Publish | messages.AddFile) -> Found | Done:
        if isinstance(request, messages.AddFile):
            return self._offer_files(request.path, own_files.of_added_file(request.path))
        self._programs[request.program.id] = request
        self._recently_found = {}
        return Done()

    def _answer_program(self, link: socket.socket) -> None:
        if grants.is_own_account(link):
            channel = Channel(link, self._secret, caller=False)
            request = channel.receive(messages.Publish | messages.AddFile, None)
            try:
                channel.send(self.take(request))
            except OSError as error:
                channel.send(Failed(error.errno or errno.EIO, str(error.strerror), error.filename))
            channel.receive(Done, None)  # until the caller has it all, and closes

    # What nodes ask.

    def _answer(self, stream: Stream) -> None:
        request: messages.SourceRequest = stream.receive(messages.SourceRequest)
        match request:
            case messages.GetPlan():
                made = self._plan_for(request.node_id, request.inventory)
                stream.send(Done() if made.id == request.known_id else made)
            case messages.GetProgram():
                stream.send(self._program(request.program_id).modules)
            case messages.FindModule():
                stream.send(self._find_module(request.program_id, request.name) or Done())
            case messages.FindSparkFile():
                stream.send(self._find_spark_file(request.program_id, request.name) or Done())
            case messages.Want():
                self._track(stream, request)
            case messages.GetParcel():
                self._send(stream, request.key)
            case messages.Keep():
                self._keep(stream)
            case _:
                refuse(request)

    def _track(self, stream: Stream, want: messages.Want) -> None:
        offer = self._offer(want.key)
        size = parcels.size_of(self._contents_of(want.key))
        has_it = self._tracker.serve(stream, want.key, want.holder, offer.label, size)
        node_id = want.holder.node_id
        if has_it:
            with self._planning:
                self._fetched_bytes[node_id] += size
                self.fullest_depot_bytes = max(self.fullest_depot_bytes, self._fetched_bytes[node_id])
                if offer.library and (node := self._nodes.get(node_id)):
                    self._nodes[node_id] = replace(node, copied=node.copied | dict([offer.library]))

    def _keep(self, stream: Stream) -> None:
        self._keepers.append(threading.current_thread())
        self._is_ending.wait()
        with suppress(OSError):
            stream.send(Done())
            for patience in _KEEPER_PATIENCES:
                stream.wait_with(patience)
                stream.receive(Done)

    def _send(self, stream: Stream, key: str) -> None:
        try:
            parcels.send(stream, self._contents_of(key))
        except OSError:
            with suppress(OSError):
                self._contents[key] = self._offer(key).contents()  # a file of a library may have been edited
            raise

    def _contents_of(self, key: str) -> Contents:
        with self._listing:
            if key not in self._contents:
                self._contents[key] = self._offer(key).contents()
            return self._contents[key]

    def _offer(self, key: str) -> _Offer:
        if key not in self._offers:
            raise FileNotFoundError(errno.ENOENT, "It was offered to another cluster than this one")
        return self._offers[key]

    # Own code and files.

    def _program(self, program_id: str) -> messages.Publish:
        if program_id not in self._programs:
            raise FileNotFoundError(errno.ENOENT, "This program has not used this cluster")
        return self._programs[program_id]

    def _find_module(self, program_id: str, name: str) -> Found | None:
        """Gives the files as they are now, as a new worker on a laptop would find them."""
        recently_found = self._recently_found
        found_at, found = recently_found.get((program_id, name), (0.0, None))
        if found and time.monotonic() - found_at < LISTING_LIFE_S:
            return found
        top_level, *parts = name.split(".")
        paths = self._program(program_id).modules.paths.get(top_level, [])
        for part in parts:
            paths = own_files.find_module(part, paths) if own_files.is_namespace(paths) and part.isidentifier() else []
        if not paths or not os.path.exists(paths[0]):
            return None
        if own_files.is_namespace(paths):
            return Found(paths[0], procs.host_id())
        contents = own_files.of_module(paths[0])
        found = self._offer_files(paths[0], contents, own_files.size_refusal(paths[0], contents))
        if found.key:
            recently_found[program_id, name] = time.monotonic(), found
        return found

    def _find_spark_file(self, program_id: str, name: str) -> Found | None:
        folder = self._program(program_id).spark_files
        if folder is None or name not in os.listdir(folder):
            return None
        path = os.path.join(folder, name)
        return self._offer_files(path, own_files.of_added_file(path))

    def _offer_files(self, path: str, contents: Contents, refusal: str | None = None) -> Found:
        first_file = next((str(each) for entry, each in contents.items() if stat.S_ISREG(entry.mode)), None)
        found = Found(path, procs.host_id(), disks.stamp_of(first_file) if first_file else None)
        if refusal:
            return replace(found, refusal=refusal)
        key = parcels.key_of(found.host_id, path, list(contents))
        self._offers[key] = _Offer(os.path.basename(path), lambda: contents)
        return replace(found, key=key)

    # Libraries.

    def _plan_for(self, node_id: str, inventory: Inventory) -> Plan:
        """Executors from one image have one inventory, so a large cluster costs one plan."""
        assert self._python
        with self._planning:
            # What Ray carries within itself comes with Ray, and would look like a version that the executors lack.
            folders = [each for each in self._python.library_folders if not each.endswith("/ray/thirdparty_files")]
            sys.path.extend(folder for folder in folders if folder not in sys.path)  # for `packaging`, which Ray needs
            if self._catalog is None or self._catalog.fingerprint != installed.fingerprint(folders):
                self._catalog = Catalog(folders, Conda(self._python.base_prefix), self._catalog)
                self._plans.clear()
            kind = parcels.key_of(codec.to_plain(inventory))
            if kind not in self._plans:
                mix = plan.decide(inventory, self._catalog)
                self._plans[kind] = self._offer_libraries(mix, self._catalog, inventory), mix
            made, mix = self._plans[kind]
            if node_id:
                self._note_node(node_id, inventory, mix)
        return made

    def _offer_libraries(self, mix: plan.Mix, catalog: Catalog, inventory: Inventory) -> Plan:
        def offer(each: Library | CondaPackage) -> str:
            self._offers[each.key] = _Offer(each.label, each.contents, (each.name, each.version))
            return each.key

        supplied = {}
        for name, library in mix.supplied.items():
            keys = [offer(each) for each in mix.needs[name]]
            keys += dict.fromkeys(offer(package) for each in mix.needs[name] for package in each.shared_libraries)
            supplied[name] = messages.SuppliedLibrary(library.modules, keys, library.metadata())
        usable = {key for name, each in supplied.items() if name not in mix.refusals for key in each.parcels}
        cxx_packages = catalog.conda.cxx_packages(inventory.cxx_version) if usable else []
        preloads = [package.key for package in cxx_packages if package.key in usable]
        made = Plan("", supplied, mix.refusals, preloads)
        return replace(made, id=parcels.key_of(codec.to_plain(made)))

    def _note_node(self, node_id: str, inventory: Inventory, mix: plan.Mix) -> None:
        earlier = self._nodes.get(node_id, NodeLibraries())
        now = self._nodes[node_id] = replace(mix.summary(inventory), copied=earlier.copied)
        if now.differing and now.differing != earlier.differing:
            self._on_advice(describe_differences(mix))


def describe_differences(mix: plan.Mix) -> str:
    named = [f"{name} {own} (the driver has {drivers})" for name, (own, drivers) in mix.differences.items()]
    more = len(named) - MAX_NAMED_DIFFERENCES
    rest = f", and {more} more that status() lists" if more > 0 else ""
    return (
        f"Some executors keep their own versions of {', '.join(named[:MAX_NAMED_DIFFERENCES])}{rest}. "
        "To run the driver's, set environment='driver'."
    )


def ask_controller(secret: str, request: messages.Publish | messages.AddFile) -> Found | Done:
    """Calls `take` of the controller's source. It is for processes of the driver's host and account."""
    with socket.socket(socket.AF_UNIX) as link:
        link.connect(grants.socket_name(secret, SOCKET_USE))
        channel = Channel(link, secret, caller=True)
        channel.send(request)
        reply: Found | Done | Failed = channel.receive(Found | Done | Failed, None)
    if isinstance(reply, Failed):
        raise OSError(reply.errno, reply.reason, reply.path)
    return reply
