"""`zoo-cluster doctor`."""

from argparse import Namespace

from ..adapters.spark_app import SparkApp
from ..driver.doctor import examine
from ..driver.sources import Sources
from ..model.settings import from_arguments
from ..view.status import printable
from .launching import settings_in, spark


def doctor(options: Namespace) -> int:
    arguments = from_arguments(settings_in(options))
    with spark(options, "zoo-cluster doctor") as context:
        app = SparkApp(context)
        findings = examine(app, Sources(app.conf, arguments).settings)
    for where, is_problem, text in findings:
        print(printable(f"{'PROBLEM' if is_problem else 'ok':8}{where}: {text}"))
    return any(finding.is_problem for finding in findings)
