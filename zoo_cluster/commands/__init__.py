"""The subcommands of `zoo-cluster`."""
