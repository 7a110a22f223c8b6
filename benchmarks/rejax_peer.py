"""rejax's DQN on the CartPole workload, in an environment of its own: rejax_peer.py CORES SECONDS."""

import json
import os
import sys
import time
from typing import Any

_ENVS, _BATCH, _CAPACITY, _WARM_UP = 64, 256, 100_000, 2_000  # as in conf/experiment/bench_cartpole.yaml
_ITERATIONS = 250  # in one compiled call; each steps every environment once, and makes one update


def rejax(seconds: float) -> dict[str, float]:
    import jax
    from flax import linen
    from rejax import DQN
    from rejax.networks import DiscreteQNetwork, EpsilonGreedyPolicy

    class Wider(DQN):
        @classmethod
        def create_agent(cls, config: Any, env: Any, env_params: Any) -> dict[str, Any]:
            kind = EpsilonGreedyPolicy(DiscreteQNetwork)
            return {"agent": kind(hidden_layer_sizes=(128, 128), action_dim=2, activation=linen.relu)}

    algorithm = Wider.create(
        env="CartPole-v1", num_envs=_ENVS, batch_size=_BATCH, buffer_size=_CAPACITY, fill_buffer=_WARM_UP
    )
    train = jax.jit(lambda state: jax.lax.fori_loop(0, _ITERATIONS, lambda _, s: algorithm.train_iteration(s), state))
    # Twice, since the first call changes some types, and so the second may compile again.
    state = train(train(algorithm.init_state(jax.random.PRNGKey(0))))
    steps, updates, start = int(state.global_step), int(state.q_ts.step), time.perf_counter()
    while time.perf_counter() - start < seconds:
        state = jax.block_until_ready(train(state))
    sampled = int(state.global_step) - steps
    return {
        "steps_per_s": sampled / (time.perf_counter() - start),
        "samples_per_insert": (int(state.q_ts.step) - updates) * _BATCH / sampled,
    }


if __name__ == "__main__":
    if hasattr(os, "sched_setaffinity"):  # XLA starts a thread for each core that it may use
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(sys.argv[1])])
    print(json.dumps(rejax(float(sys.argv[2]))))
