"""The choice of an unset γ."""


def discount(time_limit: int | None) -> float:
    """A γ that looks a fifth of an episode ahead, as in TD-MPC2 (Hansen et al., 2024).

    Further ahead, the critic of a short episode learns mostly from its own guesses past the limit.
    """
    return min(max(1 - 5 / time_limit, 0.97), 0.995) if time_limit else 0.99
