"""Makes a program's libraries, own code and added files follow it to the nodes, each at its first use.

A *source* offers them as parcels, and each node keeps those that it has fetched in its *depot* (`node/depot.py`). The
controller's process is the source for all programs on the driver's host. A client elsewhere is its own.

In a source:
    source.py        answers the nodes
    catalog.py       the driver's libraries; conda.py adds the shared libraries that they need
    plan.py          which of them an executor gets, and which mixes are refused
    own_files.py     a program's modules and added files, as parcels
    tracker.py       who copies a parcel from whom

In a user's process:
    own_modules.py   what it finds outside its libraries
    program.py       tells its source of those, and counts a *revision* for each reload or install

Shipped, for every Python process of a node:
    sitecustomize.py and startup.py    put the next two into the import system
    libraries.py     supplies the driver's libraries; installed.py reads what either side has
    own_code.py      supplies a program's modules
    added_files.py   `ctx.add_file`
    spark_habits.py  `SparkFiles`, broadcasts, and a copy of `os.environ` as `env_vars`
    spark_tasks.py   PyArrow for the Spark tasks that move DataFrames
    virtualenvs.py   `pip` in a runtime_env
"""
