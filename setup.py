import re
from pathlib import Path

from setuptools import find_packages, setup

HERE = Path(__file__).parent
DATA = ["ray[data]", "pyarrow>=16", "pandas"]
YARN = ["conda-pack", "venv-pack", "setuptools"]

setup(
    name="zoo_cluster",
    version=re.search(r'RELEASE = "(.*)"', (HERE / "zoo_cluster/wire/__init__.py").read_text())[1],
    description="Run Ray inside Spark executors",
    long_description=(HERE / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    packages=find_packages(include=["zoo_cluster*"]),
    package_data={"zoo_cluster": ["py.typed", "storage/hadoop/*.java"]},
    python_requires=">=3.10",
    install_requires=["ray>=2.52", "pyspark>=3.5", "psutil", "cloudpickle", "javaproperties>=0.8", "cryptography>=39"],
    extras_require={
        "data": DATA,
        "yarn": YARN,
        "test": [
            *DATA,
            *YARN,
            "ray[default,train,serve,client]",
            "pyspark[connect]",
            "pytest",
            "pytest-timeout",
            "pytest-xdist",
            "build",
            "pex",
            "pip",
            "ipykernel",
            "nbclient",
            "prometheus_client",
            "polars",
            "JPype1",
            "scikit-learn",
            "xgboost-cpu",
            "setuptools>=70.1",  # builds a wheel by itself; a new venv may bring an older one
        ],
        "dev": ["ruff", "mypy", "types-psutil", "matplotlib"],
    },
    entry_points={
        "console_scripts": ["zoo-cluster = zoo_cluster.cli:main"],
        "pytest11": ["zoo_cluster = zoo_cluster.testing"],
    },
    classifiers=["Operating System :: POSIX :: Linux", "Framework :: Pytest", "Typing :: Typed"],
)
