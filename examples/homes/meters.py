"""A home's year, from the files of CityLearn's package, and what its controller knows each hour.

Both interpreters import this, so it needs only NumPy.
"""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np

DATASET, HOMES = "citylearn_challenge_2022_phase_all", 17
WEEK = 168  # week w has the hours 168w + 1 to 168w + 168, and begins with an empty battery
HELD_OUT = tuple(range(3, 52, 4))
TRAINING = tuple(it for it in range(52) if it not in HELD_OUT)
CAPACITY, POWER = 6.4, 5.0  # of every battery, in kWh and kW
# CityLearn's curves: the round trip's efficiency by the power, and the most power by the charge.
EFFICIENCY = np.array([[0, 0.3, 0.7, 0.8, 1], [0.83, 0.83, 0.9, 0.9, 0.85]])
MOST_POWER = np.array([[0, 0.8, 1], [1, 1, 0.2]])
FEATURES = (
    "charge",  # as a share of the capacity
    "sine",
    "cosine",
    "price",  # in the coming hour
    "price_later",  # three hours after that
    "load",  # in the last hour, as is the next
    "net",  # the load less the solar power
    "net_before",
    "expected",  # the net load of the coming hour
    "usual",  # the same, from past days alone
    "usual_soon",  # the mean of that over the four hours after it
    "usual_evening",  # and over the hours of the peak price
    "sunshine",  # the last three hours' solar power, less what is usual
)


class Year(NamedTuple):
    """Each field has a row for each hour."""

    load: np.ndarray  # kWh
    solar: np.ndarray  # kWh
    price: np.ndarray  # dollars a kWh

    @classmethod
    def read(cls, folder, home):
        name, folder = f"Building_{home + 1}", Path(folder)
        schema = json.loads((folder / "schema.json").read_text())["buildings"][name]
        panels = schema["pv"]["attributes"]["nominal_power"]
        table = {"delimiter": ",", "skiprows": 1, "unpack": True}
        load, solar = np.loadtxt(folder / f"{name}.csv", usecols=(7, 11), **table)
        price = np.loadtxt(folder / "pricing.csv", usecols=0, **table)
        return cls(load, solar * panels / 1000, price)

    def bill(self, hour, battery=0.0):
        """With so many kWh drawn by the battery. As in CityLearn's score, exports earn nothing."""
        return self.price[hour] * (self.load[hour] - self.solar[hour] + battery).clip(0)

    def features(self):
        """All but the charge. Row t knows the meters up to hour t, and the tariff."""
        hours, net = np.arange(len(self.load)), self.load - self.solar
        load, solar = _usual(self.load), _usual(self.solar)
        usual = load - solar
        # Today's departures from the usual last for a while.
        clear = (self.solar + 0.1) / (solar[:, 0] + 0.1)
        expected = load[:, 1] + 0.6 * (self.load - load[:, 0]) - solar[:, 1] * clear.clip(0, 1.3)
        evening = np.isin((hours[:, None] + np.arange(24)) % 24, range(16, 21))
        columns = (
            np.sin(2 * np.pi * hours / 24),
            np.cos(2 * np.pi * hours / 24),
            np.roll(self.price, -1),
            np.roll(self.price, -4),
            self.load,
            net,
            np.r_[net[0], net[:-1]],
            expected,
            usual[:, 1],
            usual[:, 2:6].mean(axis=1),
            usual.mean(axis=1, where=evening),
            np.convolve(self.solar - solar[:, 0], np.ones(3) / 3)[: len(hours)],
        )
        return np.column_stack(columns).astype(np.float32)


def _usual(series):
    """At [t, k], a fading mean of the days before at the time of hour t + k, for k up to 23."""
    days = series.reshape(-1, 24)
    means = np.zeros((len(days) + 1, 24))
    for day, values in enumerate(days):
        means[day + 1] = means[day] + max(1 / (day + 1), 0.2) * (values - means[day])
    return np.lib.stride_tricks.sliding_window_view(means.ravel(), 24)[: len(series)]
