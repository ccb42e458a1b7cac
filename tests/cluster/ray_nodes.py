"""A Ray cluster, in a process of its own so that it can be in a network namespace.

It prints its address, then answers each line: `add OPTIONS` makes a node, and `remove PID` kills the node
that a process descends from. Ray's own head has no resources, so no actor lands there.
"""

import itertools
import json
import sys
from pathlib import Path

from ray.cluster_utils import Cluster

from endospore.integrations.ray.ray_connection import kept_to_this_machine


def ancestors(pid):
    while pid > 1:
        yield pid
        pid = int(Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()[1])


with kept_to_this_machine():
    cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 0, "include_dashboard": False})
    try:
        print("answer", cluster.address, flush=True)
        for line, number in zip(sys.stdin, itertools.count(2)):
            verb, argument = line.split(maxsplit=1)
            if verb == "add":
                node = cluster.add_node(node_ip_address=f"127.0.0.{number}", **json.loads(argument))
            else:
                above = set(ancestors(int(argument)))
                (node,) = (
                    n for n in cluster.worker_nodes if n.all_processes["raylet"][0].process.pid in above
                )
                cluster.remove_node(node, allow_graceful=False)
            print("answer", node.node_ip_address, flush=True)
    finally:
        cluster.shutdown()
