"""What is found out about an environment before a run starts."""

from dataclasses import dataclass

from fednpg.collectors.environments import Env, time_limit
from fednpg.collectors.randomness import seeding_fault
from fednpg.learning.advantages import discount
from fednpg.policy.spaces import Spaces


@dataclass(frozen=True)
class Survey:
    spaces: Spaces
    discount: float  # the γ that suits it
    task: str | None = None  # the id that it is registered under
    fault: str | None = None  # what is wrong with it that we cannot mend

    @classmethod
    def of(cls, env: Env) -> "Survey":
        spaces, spec = Spaces(env.observation_space, env.action_space), env.unwrapped.spec
        task = spec.id if spec else None
        return cls(spaces, discount(time_limit(env)), task, seeding_fault(env, spaces))
