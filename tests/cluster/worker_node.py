"""`ray start --address`, which itself refuses to join a cluster that stays on loopback."""

import signal
import sys

from ray._private.node import Node
from ray._private.parameter import RayParams

if __name__ == "__main__":
    options = RayParams(
        gcs_address=sys.argv[1],
        node_ip_address="127.0.0.1",
        num_cpus=3,
        object_store_memory=10**8,
        min_worker_port=0,
        max_worker_port=0,
        dashboard_agent_listen_port=0,
    )
    node = Node(options, head=False)
    print("runtime started", flush=True)
    signal.pause()
