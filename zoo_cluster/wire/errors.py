"""The errors that users see."""


class ClusterError(RuntimeError):
    """The cluster cannot do what was asked."""


class ConfigError(ClusterError, ValueError):
    """A setting or argument is wrong."""


class StartupError(ClusterError):
    """The cluster could not start. All that had started is gone."""


class DoesNotFit(StartupError, ConfigError):
    """The settings ask for more than the application can ever get."""


class ClusterGone(ClusterError):
    """There is no such running cluster."""


class HeadLostError(ClusterError):
    """The driver lost its Ray session. Object references and actor handles from before are invalid."""


class SupplyError(ClusterError):
    """A library, a module or a file cannot be copied to a node. It is no ImportError, which libraries pass over."""


class WaitTimeout(ClusterError, TimeoutError):
    """What was waited for did not happen in time."""


class Evacuate(Exception):
    """Raised by a `health_check` to ask that its node be replaced while it still works."""
