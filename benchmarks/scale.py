"""Start-up time, time against the number of agents, and memory. Run it on an idle machine."""

import time
from contextlib import suppress

import psutil
from commands import pace, scratch, trained
from tables import listed, write_table


def first_iteration(env):
    """Seconds from the command to the first line of metrics."""
    with scratch() as place:
        began = time.perf_counter()
        process = place.start("train", env, out="run", iterations=2)
        while not place.metrics and process.poll() is None:
            time.sleep(0.02)
        seconds = time.perf_counter() - began
        place.finish(process)
    return seconds


def peak_megabytes(env, **settings):
    """The sum over the processes of each one's highest resident memory. It needs Linux."""
    with scratch() as place:
        process, peaks = place.start("train", env, out="run", **settings), {}
        while process.poll() is None:
            with suppress(psutil.Error, OSError, IndexError):  # one has just ended
                for one in [process, *psutil.Process(process.pid).children(recursive=True)]:
                    with open(f"/proc/{one.pid}/status") as status:
                        peaks[one.pid] = int(status.read().split("VmHWM:")[1].split()[0])
            time.sleep(0.1)
        place.finish(process)
    return sum(peaks.values()) * 1024 / 1e6


def start_up():
    envs = ("Swimmer-v4", "Hopper-v4", "Humanoid-v4")
    rows = [{"env": env, "seconds": listed(first_iteration(env) for _ in range(2))} for env in envs]
    write_table("start-up", rows)


def scale():
    few, many = (pace(trained("Hopper-v4", agents=n, iterations=k)) for n, k in ((8, 18), (80, 7)))
    figures = {
        "iteration time on Hopper-v4: 80 agents over 8": 10 * few / many,
        # Ten iterations fill the critics' memory, and end with a checkpoint.
        "256 agents on Hopper-v4 (MB)": peak_megabytes("Hopper-v4", agents=256, iterations=10),
        "8 agents on Humanoid-v4 with the paper preset (MB)": peak_megabytes(
            "Humanoid-v4", preset="paper", iterations=3
        ),
    }
    write_table("scale", [{"measure": name, "value": round(it, 1)} for name, it in figures.items()])


if __name__ == "__main__":
    start_up()
    scale()
