"""Time against the number of agents, and memory. Run it on an idle machine."""

from commands import pace, peak_megabytes, trained
from tables import write_table


def scale():
    few, many = (pace(trained("Hopper-v4", agents=n, iterations=k)) for n, k in ((8, 18), (80, 7)))
    figures = {
        "iteration time on Hopper-v4: 80 agents over 8": 10 * few / many,
        "256 agents on Hopper-v4 (MB)": peak_megabytes("Hopper-v4", agents=256, iterations=3)[0],
        "8 agents on Humanoid-v4 with the paper preset (MB)": peak_megabytes(
            "Humanoid-v4", preset="paper", iterations=3
        )[0],
    }
    write_table("scale", [{"measure": name, "value": round(it, 1)} for name, it in figures.items()])


if __name__ == "__main__":
    scale()
