"""Secrets of clusters that encrypt."""

from zoo_cluster.controller import authority
from zoo_cluster.wire import tls


def encrypted(secret):
    return tls.with_identity(secret, authority.issue_identity(authority.create()))


ENCRYPTED = encrypted("secret")
