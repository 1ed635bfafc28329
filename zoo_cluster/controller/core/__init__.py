"""The controller's decisions. They run in the controller's process, do no I/O, and take the time as an input.

So the tests drive this very code in simulated time. `core.Core` is the door:

    observe   observations, commands   messages and requests become facts in the fleet (fleet, node)
    decide    core                     a pass asks each topic's policies, and applies their actions to the store
    act       effects                  the service carries out what the actions have queued
    answer    queries                  immutable views: no Node or Fleet leaves the core

Every other file is a topic, with its rules, their effects, and the state that it keeps. Facts that several topics
write are in the fleet. A topic imports only those above it in this list:

    capacity        how many nodes fit an executor, and how many are missing
    sizing          the groups' shapes and counts, fitted to the Spark application
    hosts           hosts' names, hosts that keep failing, and hosts that have vanished
    health          what is wrong with a node, and how often agents are heard
    cluster_state   the cluster's state, and its membership
    clients         clients' holds, raylets, own nodes and saves
    starting        ranks, the head, and the order in which Ray comes up
    placement       the Spark tasks that bring nodes
    demand          what Ray's work asks for, and what can never run
    gcs             polls of the GCS, orders to it, and its restart
    recovery        the step for each fault, and giving up
    drain           nodes that leave by plan
    scaling         how many nodes are wanted
"""
