"""Training steps a second: fednpg at its defaults and the peer, in turn. Use an idle machine.

Both learners have 8 environments of 512 steps, layers 64, 64 and 10 CG steps. The peer's critic
takes 10 epochs. Its vector environment and thread count are chosen by a first trial.
"""

import time
from statistics import median

import peer
from commands import pace, trained
from tables import listed, write_table

from fednpg.engines.processes import cores

ENVS = ("Swimmer-v5", "Hopper-v5", "Humanoid-v5")
ROUNDS = 3
STEPS = 512
ITERATIONS = 21  # so that the timed ones hold a checkpoint


def peer_pace(env, processes, threads, iterations):
    shape = {"n_steps": STEPS, "cg_max_steps": 10, "n_critic_updates": 10}
    model = peer.build(env, 0, processes=processes, threads=threads, **shape)
    batch = STEPS * peer.ENVIRONMENTS
    model.learn(batch)
    began = time.perf_counter()
    model.learn(iterations * batch, reset_num_timesteps=False)
    seconds = time.perf_counter() - began
    model.env.close()
    return iterations * batch / seconds


def measure(env):
    setups = [(processes, threads) for processes in (False, True) for threads in {1, cores()}]
    processes, threads = max(setups, key=lambda setup: peer_pace(env, *setup, 1))
    rounds = [
        (
            peer_pace(env, processes, threads, 3),
            pace(trained(env, steps=STEPS, iterations=ITERATIONS)),
        )
        for _ in range(ROUNDS)
    ]
    theirs, ours = zip(*rounds, strict=True)
    return {
        "env": env,
        "peer": round(median(theirs)),
        "fednpg": round(median(ours)),
        "times_the_peer": round(median(ours) / median(theirs), 2),
        "peer_setup": f"{'SubprocVecEnv' if processes else 'DummyVecEnv'} threads={threads}",
        "peer_rounds": listed(theirs),
        "fednpg_rounds": listed(ours),
    }


if __name__ == "__main__":
    write_table("speed", [measure(env) for env in ENVS])
