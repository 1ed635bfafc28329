"""The files in a node's folder that hold what the controller sends its agent: Ray's certificate, and Hadoop's tokens.

Their names never change, so variables can name them before they are there. Each is replaced in one step.
"""

import base64
import os
from contextlib import suppress

from ..wire.messages.agent import Certificate, HadoopTokens
from ..wire.specs import ClusterSpec
from .linux.node_dir import write_private

TOKEN_VARIABLE = "HADOOP_TOKEN_FILE_LOCATION"
_TLS_FILES = {
    "RAY_TLS_SERVER_KEY": "key.pem",
    "RAY_TLS_SERVER_CERT": "certificate.pem",
    "RAY_TLS_CA_CERT": "authority.pem",
}
_NO_TOKENS = b"HDTS\0\0\0"  # Hadoop's magic number, the format's version, and two counts


def token_file(node_dir: str) -> str:
    return os.path.join(node_dir, "hadoop-tokens")


def tls_variables(node_dir: str) -> dict[str, str]:
    """Returns them for a process that uses this node's raylet."""
    return {"RAY_USE_TLS": "1", **{name: os.path.join(node_dir, file) for name, file in _TLS_FILES.items()}}


def variables(cluster: ClusterSpec, node_dir: str) -> dict[str, str]:
    of_tokens = {TOKEN_VARIABLE: token_file(node_dir)} if cluster.has_hadoop_tokens else {}
    return of_tokens | (tls_variables(node_dir) if cluster.is_encrypted else {})


def store_first_tokens(node_dir: str) -> None:
    """Those of the container serve until the driver's arrive. YARN writes them once, so they may have expired."""
    tokens = _NO_TOKENS
    with suppress(KeyError, OSError), open(os.environ[TOKEN_VARIABLE], "rb") as file:
        tokens = file.read()
    write_private(token_file(node_dir), tokens)


def store(node_dir: str, message: Certificate | HadoopTokens) -> None:
    if isinstance(message, HadoopTokens):
        write_private(token_file(node_dir), base64.b64decode(message.tokens))
    elif not os.path.exists(
        os.path.join(node_dir, _TLS_FILES["RAY_TLS_CA_CERT"])
    ):  # or a key could meet another's certificate
        for file, text in zip(_TLS_FILES.values(), (message.key, message.certificate, message.authority), strict=True):
            write_private(os.path.join(node_dir, file), text.encode())
