"""Any URI that Spark can read, through Spark's own connectors. No `libhdfs` comes with Spark or with PyArrow.

A *gateway* is Hadoop's FileSystem behind a port on loopback. The driver's JVM holds one. Each node on an executor
starts a small JVM for one at first use, from the executor's class path. A *root* is a URI's scheme and authority.

    Gateway.java    serves files
    Access.java     in the driver's JVM: Spark's configuration, and tokens that it keeps fresh
    gateway.py      the caller's side of the port
    driver_jvm.py   compiles both inside the driver's JVM, with Spark's own Janino, and shares them on that host
    node_jvm.py     starts a node's JVM
    service.py      in the controller: hands the driver's configuration and tokens to the nodes
    routes.py       which gateway a process uses
    folder.py       files and folders on a gateway; `storage/filesystem.py` makes that a PyArrow file system
"""
