"""What is computed from a batch of steps: its advantages, and the calculus that algorithms need.

A step's advantage is made in five stages, which `federation/agent.py` calls in this order:

1. A critic gives the value of each state (`critics.py`). It is either the agent's own
   (`own_critic.py`), or one that the federation fits together (`shared_critic.py`, with an agent's
   part in `critic_targets.py`). Both scale their network's outputs by `value_scale.py`.
2. Generalised advantage estimation turns the rewards and those values into advantages
   (`advantages.py`). The values plus the advantages are the critic's next targets.
3. The advantages are standardised by the whole federation's mean and deviation (`calibration.py`).
4. An action penalty and an entropy bonus are added to them (`exploration.py`).
5. They go into a `Surrogate` (`surrogate.py`), from which an algorithm takes the policy gradient,
   products with the Fisher matrix, and the gain and the KL of a step.

Under `--replay`, `replay.py` takes the place of the first two stages. It keeps the steps
(`replay_buffer.py`), and takes the advantages from action values (`action_values.py`). Either kind
of shared critic is fitted through the interface in `fitting.py`.

The other modules stand beside that path:

- `conjugate_gradients.py` and `descent.py` are the solvers: conjugate gradients, and Adam.
- `derivatives.py` has a policy gradient and a model of the Fisher matrix that need no JAX.
- `moments.py` learns the normaliser of the observations. `noisy_estimates.py` finds centres and
  spreads under differential privacy.
- `personal.py` learns an agent's private weights, and `disagreement.py` notices a need for them.
"""
