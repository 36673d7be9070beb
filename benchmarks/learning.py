"""Training returns under the defaults and the tuned preset."""

from statistics import mean

from studies import carry_out, seeded
from tables import listed, write_table

from fednpg.studies.statistics import final_return

PLAN = {("Hopper-v4", "defaults"): seeded("Hopper-v4", iterations=488)} | {
    (env, "tuned preset"): seeded(env, preset="tuned", algo="fednpg-lean")
    for env in ("Swimmer-v5", "Hopper-v5", "Humanoid-v5")
}


def row(env, name, records):
    finals = [final_return(it.history) for it in records]
    return {
        "env": env,
        "settings": name,
        "algo": records[0].settings.algo,
        "steps": int(records[0].history["env_steps"][-1]),
        "final_return": round(mean(finals), 1),
        "final_seeds": listed(finals),
    }


if __name__ == "__main__":
    write_table("learning", [row(*key, records) for key, records in carry_out(PLAN).items()])
