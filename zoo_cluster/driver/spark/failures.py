"""Makes a failed Spark job's text short enough to read."""

import re

MAX_CAUSE_CHARS = 900
_PYTHON_ERROR = re.compile(r"(?!java\.|org\.)[\w.]*(Error|Exception): |\S*python\S*: ")
_JAVA_CAUSE = "Caused by: "
_SIGNS_OF_WRONG_PYTHON = ("VERSION_MISMATCH", "different version", "Cannot run program")


def explain(text: str, host: str | None) -> str:
    """Cuts a failed job's stack traces down to where it failed and why."""
    place = f" on {host}" if host else ""
    explanation = f"a Spark task failed{place}: {_root_cause(text)[:MAX_CAUSE_CHARS]}"
    if any(sign in text for sign in _SIGNS_OF_WRONG_PYTHON):
        explanation += " Set PYSPARK_PYTHON to the same version as the driver's, or ship that with --archives."
    return explanation


def _root_cause(text: str) -> str:
    """Returns the last error of Python's, else the last cause of Java's, else the last line that is no stack frame."""
    lines = [line.strip() for line in text.splitlines() if line.strip() and not line.startswith("\t")]
    python_errors = [line for line in lines if _PYTHON_ERROR.match(line)]
    java_causes = [line.removeprefix(_JAVA_CAUSE) for line in lines if line.startswith(_JAVA_CAUSE)]
    for candidates in (python_errors, java_causes, lines):
        if candidates:
            return candidates[-1]
    return "no reason given"
