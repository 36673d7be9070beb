"""The default settings beside the peer at equal total steps.

A score is the mean return of 20 episodes with deterministic actions. Every policy meets the same
episodes. The peer has its own defaults, whose batch of 2,048 steps is split over 8 environments.
"""

import json
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from statistics import mean

from studies import RUNS, SEEDS, carry_out, folder, seeded
from tables import listed, write_table

import fednpg
from fednpg.engines.processes import cores
from fednpg.envs.making import sources
from fednpg.runs.evaluation import FIRST_SEED, Evaluator, usual_trial

BATCH = 8 * 512
EPISODES = 20
ITERATIONS = {
    "CartPole-v1": 50,
    "Acrobot-v1": 50,
    "Pendulum-v1": 100,
    "InvertedPendulum-v5": 50,
    "Reacher-v5": 100,
    "HalfCheetah-v5": 250,
}


def plan():
    runs = {}
    for env, iterations in ITERATIONS.items():
        runs[env, "all"] = seeded(env, iterations=iterations)
        runs[env, "half"] = seeded(env, iterations=2 * iterations, participation=0.5)
    return runs


def score(run, episodes=EPISODES):
    with Evaluator(sources(run), run) as evaluator:
        return evaluator.run(usual_trial(fednpg.load(folder(run)), episodes)).return_mean


def peer_score(env, seed):
    kept = RUNS / "peer" / f"{env}-{seed}.json"
    if not kept.exists():
        import peer

        model = peer.build(env, seed, n_steps=2048 // peer.ENVIRONMENTS)
        model.learn(ITERATIONS[env] * BATCH)
        kept.parent.mkdir(parents=True, exist_ok=True)
        kept.write_text(
            json.dumps(peer.returns(model, env, range(FIRST_SEED, FIRST_SEED + EPISODES)))
        )
    return mean(json.loads(kept.read_text()))


def by_the_peers_tools(run):
    import peer

    return peer.evaluated(fednpg.load(folder(run)), run.env, EPISODES)


def beside_peer(runs, env, pool):
    scores = {share: [score(run) for run in runs[env, share]] for share in ("all", "half")}
    scores["peer"] = list(pool.map(peer_score, [env] * len(SEEDS), SEEDS))
    return {
        "env": env,
        "steps": ITERATIONS[env] * BATCH,
        **{name: round(mean(values), 2) for name, values in scores.items()},
        **{f"{name}_seeds": listed(values) for name, values in scores.items()},
        "all_seed_0_by_evaluate_policy": round(by_the_peers_tools(runs[env, "all"][0]), 2),
    }


if __name__ == "__main__":
    runs = plan()
    carry_out(runs)
    with ProcessPoolExecutor(cores(), get_context("spawn")) as pool:
        write_table("defaults", [beside_peer(runs, env, pool) for env in ITERATIONS])
