"""Gives the nodes the files that a program names: plain paths in Ray's libraries, and the folder of `ctx.storage`."""
