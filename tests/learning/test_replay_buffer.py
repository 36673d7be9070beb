"""The buffer of `--replay` against plain loops, and what saving it costs."""

import numpy as np
import pytest

from fednpg.collectors.steps import Batch
from fednpg.learning import replay_buffer
from fednpg.learning.replay_buffer import CHUNK_ROWS, Experience, ReplayBuffer, RewardLevel
from fednpg.storage.chunks import CHUNKS, delete_other_chunks, read_chunks, write_chunks

GAMMA = 0.9


def drawn_batch(random, steps=40, offset=0.0):
    """Each observation is its step's number, and a final one is that number and a half."""
    ends = random.random(steps) < 0.25
    ends[-1] = True
    truncations = np.flatnonzero(ends & (random.random(steps) < 0.5))
    return Batch(
        observations=np.arange(steps, dtype=float)[:, None],
        choices=random.normal(size=(steps, 1)).astype(np.float32),
        rewards=offset + random.normal(size=steps),
        legal=np.ones((steps, 0), bool),
        ends=ends,
        truncations=truncations,
        final_observations=truncations[:, None] + 0.5,
    )


def numbered(start, stop):
    """Steps that each end an episode, and whose observations count from `start`."""
    count = stop - start
    return Batch(
        observations=np.arange(start, stop, dtype=float)[:, None],
        choices=np.zeros((count, 1), np.float32),
        rewards=np.ones(count),
        legal=np.ones((count, 0), bool),
        ends=np.ones(count, bool),
    )


def held(buffer):
    return buffer.latest(len(buffer)).observations[:, 0].tolist()


@pytest.mark.parametrize("seed", range(5))
def test_each_step_gives_its_three_step_return_up_to_its_trajectorys_end(seed):
    batch = drawn_batch(np.random.default_rng(seed))
    experience = Experience.of(batch, GAMMA)
    assert len(experience.rewards) == len(batch)
    for start in range(len(batch)):
        last = start
        while last < start + 2 and not batch.ends[last]:
            last += 1
        rewards = batch.rewards[start : last + 1]
        assert experience.rewards[start] == pytest.approx(
            rewards @ GAMMA ** np.arange(len(rewards))
        )
        if batch.ends[last] and last not in batch.truncations:
            assert experience.discounts[start] == 0
        else:
            assert experience.discounts[start] == pytest.approx(GAMMA ** len(rewards))
            assert experience.following[start, 0] == last + (0.5 if batch.ends[last] else 1)


def test_with_masks_a_following_state_always_has_its_own_mask():
    batch = drawn_batch(np.random.default_rng(0))
    legal = np.eye(len(batch), dtype=bool)
    experience = Experience.of(Batch(**vars(batch) | {"legal": legal}), GAMMA)
    goes_on = experience.discounts > 0
    assert goes_on.sum() > 10
    states = experience.following[goes_on, 0]
    assert states.tolist() == experience.following_legal[goes_on].argmax(axis=1).tolist()


@pytest.mark.parametrize("offset", [0, 1e6])
def test_the_level_is_that_of_all_transitions_however_they_arrive(offset):
    random = np.random.default_rng(0)
    parts = [Experience.of(drawn_batch(random, offset=offset), GAMMA) for _ in range(6)]
    level = RewardLevel()
    for part in parts:
        level = level.extended(part)
    rewards = np.concatenate([part.rewards for part in parts])
    shares = 1 - np.concatenate([part.discounts for part in parts])
    value = rewards.sum() / shares.sum()
    assert level.value == pytest.approx(value, rel=1e-12)
    assert level.mean_square == pytest.approx(np.mean((rewards - value * shares) ** 2), rel=1e-9)


def test_a_full_buffer_forgets_its_oldest_steps_and_leaves_the_last_state_whole():
    buffer = ReplayBuffer(3 * CHUNK_ROWS)
    for start in range(0, 20_000, 500):
        before, steps_before = buffer, held(buffer) if len(buffer) else None
        buffer = buffer.extended(numbered(start, start + 500), GAMMA, iteration=start)
        assert held(buffer) == list(range(start + 500 - len(buffer), start + 500))
        assert min(start + 500, 2 * CHUNK_ROWS) <= len(buffer) <= 3 * CHUNK_ROWS
        assert not steps_before or held(before) == steps_before


def test_a_batch_that_is_longer_than_the_buffer_leaves_its_latest_steps():
    buffer = ReplayBuffer(2 * CHUNK_ROWS).extended(numbered(0, 10 * CHUNK_ROWS), GAMMA, 0)
    assert held(buffer) == list(range(8 * CHUNK_ROWS, 10 * CHUNK_ROWS))


def test_wide_steps_are_bounded_in_bytes(monkeypatch):
    monkeypatch.setattr(replay_buffer, "MAX_BYTES", 36 * 4 * CHUNK_ROWS)  # A row has 36 bytes.
    buffer = ReplayBuffer(10**6).extended(numbered(0, 10 * CHUNK_ROWS), GAMMA, 0)
    assert len(buffer) == 4 * CHUNK_ROWS


def test_a_save_writes_only_new_chunks_and_the_folder_gives_all_back(tmp_path):
    buffer = ReplayBuffer(4 * CHUNK_ROWS)
    for iteration in range(1, 12):
        steps = numbered(700 * (iteration - 1), 700 * iteration)
        buffer = buffer.extended(steps, GAMMA, iteration)
        saved = buffer.save(since=iteration)
        assert len(saved[CHUNKS]) <= 1
        write_chunks(saved, tmp_path / "steps")
        delete_other_chunks(saved, tmp_path / "steps")
        read_chunks(saved, tmp_path / "steps")
        restored = ReplayBuffer(4 * CHUNK_ROWS).restored(saved)
        assert (held(restored), restored.level) == (held(buffer), buffer.level)
    assert len(list((tmp_path / "steps").iterdir())) == 3
