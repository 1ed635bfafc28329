"""`zoo-cluster doctor` prints what a start's checks find on the driver and on every executor."""

from argparse import Namespace

from ..driver.settings_sources import SettingsSources
from ..driver.spark.classic import SparkApp
from ..view.text import printable
from ..wire.settings import from_arguments
from .diagnosis import examine
from .launching import settings_in, spark


def doctor(options: Namespace) -> int:
    """Returns the exit status: 1 if there is a problem."""
    arguments = from_arguments(settings_in(options))
    with spark(options, "zoo-cluster doctor") as sc:
        app = SparkApp(sc)
        findings = examine(app, SettingsSources(app.conf, arguments).settings)
    for finding in findings:
        verdict = "PROBLEM" if finding.is_problem else "ok"
        print(printable(f"{verdict:8}{finding.where}: {finding.text}"))
    return int(any(finding.is_problem for finding in findings))
