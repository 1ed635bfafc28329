"""The snapshot that users get, which knows how to show itself."""

from ..wire.snapshot import Snapshot
from .text import status_text


class Status(Snapshot):
    """The cluster at one moment. It prints as a table, shows as a card in a notebook, and has `to_dict()`.

    `name` is the Spark application's, and `cluster_name` the setting. `generation` grows with each new Ray session.
    """

    @classmethod
    def of(cls, snapshot: Snapshot) -> "Status":
        return cls(**vars(snapshot))

    def __repr__(self) -> str:
        return status_text(self)

    def _repr_html_(self) -> str:
        from .card import card  # only notebooks need it, and the command line should start quickly

        return card(self)
