"""A day in the life of one of simglucose's patients with type 1 diabetes, and their usual therapy.

This is a simulation, and no medical device. The file runs in simglucose's own Python.
"""

import csv
from datetime import datetime, timedelta
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
from scipy.integrate import ode
from simglucose.controller.basal_bolus_ctrller import BBController
from simglucose.patient.t1dpatient import Action, T1DPatient
from simglucose.sensor.cgm import CGMSensor
from simglucose.simulation.scenario_gen import RandomScenario

MINUTES = 15  # between two decisions
STEPS = 24 * 60 // MINUTES
MIDNIGHT = datetime(2018, 1, 1)
LOW, HIGH = 70, 180  # the target range, in mg/dL
FAILURE = (40, 600)  # A day that leaves these bounds has failed, and ends.
DECAYS = np.exp(-MINUTES / np.array([45, 150]))  # of the insulin and the meals on board


class Day(gym.Env):
    """The action is the pump's rate for the next 15 minutes, in multiples of the basal rate.

    The observation has the sensor's glucose and its last change, the bolus that the patient's
    calculator advises for a meal just eaten, and the insulin and the meals on board. `info` has
    the minutes "below" 70 mg/dL. With a `journal`, each day that ends adds a line to that file.
    With `days` from such a journal, consecutive seeds live those days again, in turn.
    """

    observation_space = gym.spaces.Box(-np.inf, np.inf, (7,), np.float64)
    action_space = gym.spaces.Box(0, 1000, (1,), np.float64)

    def __init__(self, name, journal=None, days=()):
        self.name = name
        self.journal = journal
        self.days = days
        self.parameters = T1DPatient.withName(name)._params
        self.sensor = CGMSensor.withName("Dexcom")
        self.sensor._params = self.sensor._params.to_dict()
        self.basal = self.parameters.u2ss * self.parameters.BW / 6000  # U/min
        therapy = BBController().quest.set_index("Name").loc[name]
        self.carb_ratio = therapy.CR
        self.correction_factor = therapy.CF

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.day = int(self.np_random.integers(2**31)) if seed is None else seed
        if self.days:
            self.day = self.days[self.day % len(self.days)]
        self.patient = _quick_patient(self.parameters, self.day)
        self.meals = RandomScenario(MIDNIGHT, seed=self.day)
        self.sensor.seed = self.day
        self.reading = self.sensor.measure(self.patient)
        self.on_board = np.zeros((2, 2))  # insulin and meals, each fading at two rates
        self.glucose = []  # the true level, at each minute
        return self._observation(change=0.0, grams=0.0), {}

    def step(self, action):
        rate = float(action[0])
        before = self.reading
        grams = 0.0
        for _ in range(MINUTES):
            meal = self.meals.get_action(MIDNIGHT + timedelta(minutes=len(self.glucose))).meal
            self.patient.step(Action(CHO=meal, insulin=rate * self.basal))
            self.reading = self.sensor.measure(self.patient)
            self.glucose.append(self.patient.observation.Gsub)
            grams += meal
        self.on_board = self.on_board * DECAYS + [
            [rate - 1],
            [self._as_rate(grams / self.carb_ratio)],
        ]

        latest = np.array(self.glucose[-MINUTES:])
        failed = latest.min() < FAILURE[0] or latest.max() > FAILURE[1]
        ended = len(self.glucose) == STEPS * MINUTES
        info = {"below": float(np.sum(latest < LOW))}
        if failed or ended:
            info |= self._summary(failed)
        reward = 1 - _risk(latest).mean() / 100
        return self._observation(self.reading - before, grams), reward, bool(failed), ended, info

    def _observation(self, change, grams):
        units = 0.0
        if grams:  # This is the rule of simglucose's BBController.
            correction = (self.reading - 140) / self.correction_factor if self.reading > 150 else 0
            units = grams / self.carb_ratio + correction
        return np.array([self.reading, change, self._as_rate(units), *self.on_board.ravel()])

    def _as_rate(self, units):
        return units / MINUTES / self.basal

    def _summary(self, failed):
        """The day's percentages of time in the range and below it, and whether it failed."""
        glucose = np.array(self.glucose)
        summary = {
            "in_range": 100 * np.mean((glucose >= LOW) & (glucose <= HIGH)),
            "below_70": 100 * np.mean(glucose < LOW),
            "failed": float(failed),
        }
        if self.journal:
            with open(self.journal, "a", newline="") as file:
                csv.writer(file).writerow([self.day, *summary.values()])
        return summary


def day(**arguments):
    return gym.wrappers.TimeLimit(Day(**arguments), STEPS)


def basal_bolus(observation):
    """The usual therapy: the basal rate, and the advised bolus after each meal."""
    return np.array([1 + observation[2]])


def _risk(glucose):
    """The risk index of Kovatchev et al. (1997), which is 0 at 112 mg/dL and at most 100."""
    symmetrised = 1.509 * (np.log(np.maximum(glucose, 1)) ** 1.084 - 5.381)
    return np.minimum(10 * symmetrised**2, 100)


def _quick_patient(parameters, seed):
    """simglucose's patient, with the same equations and tolerances, but many times as fast.

    Its own looks each parameter up in pandas, and begins each minute with a tiny step.
    """
    patient = T1DPatient(parameters, random_init_bg=True, seed=seed)
    start = patient.state.astype(float)
    plain = {key: getattr(value, "item", lambda v=value: v)() for key, value in parameters.items()}
    patient._params = SimpleNamespace(**plain)
    patient._odesolver = ode(lambda t, state, *rest: patient.model(t, state.tolist(), *rest))
    patient._odesolver.set_integrator("dopri5", first_step=1.0).set_initial_value(start, 0)
    return patient
