"""Two sites on Hopper through a relay: the bytes at the socket, and the time on a slow link.

    python benchmarks/slow_link.py

The slow link carries 1 Mbit/s and adds 100 ms, in each direction and for each site. One iteration
of fednpg takes seven minutes over it.
"""

import math

from commands import free_port, scratch
from relay import Relay
from tables import write_table

SLOW = {"bits_per_second": 1e6, "delay": 0.1}
ITERATIONS = {"fednpg-lean": 20, "fedppo": 8, "fednpg-admm": 8, "fednpg-cg": 3, "fednpg": 1}


def relayed(algo, iterations, **link):
    with scratch() as place:
        sites, port = place.certify(2), free_port()
        relay = Relay(port, **link)
        server = place.serve(port, agents=2, algo=algo, iterations=iterations, timeout=3600)
        for site in sites:
            place.start("join", relay.address, "Hopper-v5", certs=site)
        place.finish(server)
        if any(it.left_out for it in place.metrics):
            raise RuntimeError(f"a site was lost:\n{(place.path / 'log.txt').read_text()}")
        return place.metrics, relay.bytes


def socket_row(algo):
    metrics, counted = relayed(algo, 100)
    return {
        "algo": algo,
        "metrics_bytes": metrics[-1].bytes_total,
        "socket_bytes": sum(counted.values()),
        "socket_over_metrics": round(sum(counted.values()) / metrics[-1].bytes_total, 3),
    }


def slow_row(algo, iterations):
    metrics, _ = relayed(algo, iterations, **SLOW)
    skipped = math.ceil(iterations / 8) if iterations > 1 else 0  # the first ones compile
    seconds = metrics[-1].seconds - (metrics[skipped - 1].seconds if skipped else 0)
    return {
        "algo": algo,
        "iterations_timed": iterations - skipped,
        "seconds_per_iteration": round(seconds / (iterations - skipped), 2),
        "bytes_per_site_and_iteration": round(metrics[-1].bytes_total / iterations / 2),
    }


if __name__ == "__main__":
    write_table("socket", [socket_row(algo) for algo in ("fednpg-admm", "fednpg-lean")])
    write_table("slow-link", [slow_row(*entry) for entry in ITERATIONS.items()])
