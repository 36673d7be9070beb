"""What was stored in format 2 is read under today's names."""

import numpy as np

from fednpg.collectors.steps import Batch
from fednpg.storage import tensors


def test_an_agent_keeps_its_compiled_states_and_its_critics_memory(tmp_path, monkeypatch):
    names = ["observations", "choices", "rewards", "ends", "cuts", "final_observations", "returns"]
    agent = {
        "collector": {"lanes": {"0": np.ones(2)}},
        "critic": {"memory": {"0": {name: np.array(at) for at, name in enumerate(names)}}},
        "state": {
            "increments": {"first": np.ones(1)},
            "calibration": {"log_unit": np.array(2.0), "offset": np.array(3.0)},
            "algorithm": {"cuts": np.array(7)},
        },
        "replica": {"shared": {"iteration": np.array(1)}},
    }
    with monkeypatch.context() as older:
        older.setattr(tensors, "FORMAT_VERSION", 2)
        tensors.save_tree(tmp_path / "agents", "agents' state", {"0": agent}, None)
    found = tensors.load_tree(tmp_path / "agents", "agents' state")[0]["0"]
    assert found["collector"]["states"]["0"].tolist() == [1, 1]
    batch = Batch(**found["critic"]["memory"]["0"])
    renamed = ["observations", "choices", "rewards", "ends", "truncations", "final_observations"]
    assert [getattr(batch, name) for name in renamed] == list(range(len(renamed)))
    assert found["state"]["algorithm"]["cuts"] == 7  # elsewhere, names are not ours to change
