"""A JVM inside the driver's own process takes SIGSEGV in its normal work."""

import pytest
from support import wait_for
from support.drivers import driver

pytestmark = [pytest.mark.slow, pytest.mark.corner]
SCRIPT = """
import jpype

def use_jvm():
    if not jpype.isJVMStarted():
        jpype.startJVM()
    try:
        jpype.java.util.ArrayList(jpype.JObject(None, jpype.java.util.Collection))
    except jpype.java.lang.NullPointerException:
        say("caught")

for _ in range(2):  # the JVM starts in the first cluster, and is there before the second
    with RayContext(sc):
        use_jvm()
    use_jvm()
"""


def test_it_lives_through_starts_and_stops(sc):
    with driver(sc, SCRIPT) as program:
        assert program.wait() == 0
    wait_for(lambda: program.output.count("SAY caught") == 4)  # a thread reads the output
