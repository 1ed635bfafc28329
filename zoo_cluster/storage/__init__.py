"""Gives the nodes the files that a program names: plain paths in Ray's libraries, and the folder of `ctx.storage`.

`file_apis` catches a path as it enters Ray. `plain_paths` decides whose file it is, has it granted (`program`,
`grants`), and gives Ray a PyArrow file system for it (`filesystem`). On a node, that uses the path directly if the node
proves to share it (`disks`), and otherwise calls its server (`remote`). Either way a `Folder` does the work.

A URI goes to `uris`, which chooses between PyArrow's own file systems and Spark's connectors (`hadoop/`).

A task can name paths too, and then serves them. So all but `service` is shipped to the nodes.
"""
