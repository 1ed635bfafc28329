"""Between a node and a *source*, which offers a program's libraries, own code and added files. See `environment/`.

A stream carries one request, and any step may fail.

- `GetPlan` is answered by a `Plan`, or by `Done` if the node has that one.
- `GetProgram` is answered by `OwnModules`, and a `Find` by `Found`, or by `Done` if there is no such thing.
- `Want` is answered by a `Turn`, perhaps much later. The node then sends `Received`, and at last `Done` or `Spoiled`.
- `GetParcel`, which any holder answers too, gets payloads and then a `Digest`: see `node/parcels.py`.
- `Keep` gets `Done` when the cluster ends. The caller says `Done`, and closes the stream once its copies are gone.

`Publish` and `AddFile` name what the source may read, so it takes them only on its Unix socket.
"""

from dataclasses import field

from ..codec import Message
from ..immutable import immutable
from .storage import Stamp

# Parcels.


@immutable
class Holder:
    """A depot, as others reach it."""

    node_id: str
    host_id: str
    ip: str
    port: int
    folder: str


@immutable
class Want(Message):
    key: str
    holder: Holder  # the caller


@immutable
class Turn(Message):
    size: int
    holder: Holder | None  # whom to ask; None: the source itself


@immutable
class Received(Message):
    size: int  # so far


@immutable
class Spoiled(Message):
    """The holder has not delivered, so nobody else should be sent there."""


@immutable
class GetParcel(Message):
    key: str


@immutable
class Digest(Message):
    sha256: str


@immutable
class Keep(Message):
    """Asks to be told of the cluster's end, which then waits for the caller."""


# Libraries.


@immutable
class OwnLibrary:
    """A distribution that is installed on an executor."""

    name: str  # normalized
    version: str
    requires: list[str] = field(default_factory=list)
    modules: list[str] = field(default_factory=list)  # given only with one of the next two
    is_gpu_build: bool = False
    is_loaded: bool = False


@immutable
class Inventory:
    """What an executor has."""

    keeps_own: bool  # its libraries come before the driver's
    machine: str
    glibc: tuple[int, ...]  # empty for another C library
    libraries: list[OwnLibrary] = field(default_factory=list)
    top_level: list[str] = field(default_factory=list)  # the modules in its folders of libraries
    cxx_version: int = 0  # of its libstdc++


@immutable
class GetPlan(Message):
    node_id: str
    inventory: Inventory
    known_id: str | None = None


@immutable
class SuppliedLibrary:
    """A library that a node gets from the driver, at its first import."""

    modules: list[str]
    parcels: list[str]  # the keys of itself and of all that it requires
    metadata: dict[str, str]  # by path in site-packages: what is known of it before that


@immutable
class Plan(Message):
    id: str
    supplied: dict[str, SuppliedLibrary] = field(default_factory=dict)  # by name
    refusals: dict[str, str] = field(default_factory=dict)  # why a library, supplied or own, cannot be imported
    preloads: list[str] = field(default_factory=list)  # parcels whose shared libraries are loaded before all others


# Own code and added files.


@immutable
class ProgramRef(Message):
    """Tells a worker whose code it runs. It travels in the job's metadata, or after a change in the task's."""

    id: str
    revision: int
    address: tuple[str, int] | None = None  # of its source, unless that is the controller


@immutable
class OwnModules(Message):
    """The top-level modules that a program finds outside its libraries."""

    paths: dict[str, list[str]] = field(default_factory=dict)  # a file, a package, or the folders of a namespace
    reloaded: list[str] = field(default_factory=list)


@immutable
class Publish(Message):
    program: ProgramRef
    modules: OwnModules
    spark_files: str | None = None  # the folder of `SparkFiles`


@immutable
class AddFile(Message):
    path: str


@immutable
class GetProgram(Message):
    program_id: str


@immutable
class FindModule(Message):
    program_id: str
    name: str


@immutable
class FindSparkFile(Message):
    program_id: str
    name: str


@immutable
class Found(Message):
    """A file or a folder of a program. Without a witness it is a namespace package, or an empty folder."""

    path: str
    host_id: str
    witness: Stamp | None = None  # a file in it
    key: str | None = None  # of a parcel that holds it, under the last part of `path`
    refusal: str | None = None  # why there is no parcel


SourceRequest = GetPlan | GetProgram | FindModule | FindSparkFile | Want | GetParcel | Keep
