"""d3rlpy 2.8.1 on one dataset of offline_data.py: python benchmarks/offline_peer.py DATASET bc|iql SEED

It gets the networks, batches, learning rate, tau and updates that rlpipe has by default, and scaled observations. Its
IQL gets the rewards scaled as in the paper. It trains on all episodes, and its last policy is the one that is played.
"""

import contextlib
import json
import sys
import time

import d3rlpy
import minari
import torch
import yaml
from common import ROOT
from d3rlpy import algos, preprocessing
from gymnasium.spaces import Discrete
from offline_data import dataset, mean_return


def main(name: str, algorithm: str, seed: int) -> dict[str, float]:
    defaults = yaml.safe_load((ROOT / "conf" / "algorithm" / f"{algorithm}.yaml").read_bytes())
    settings, updates = defaults["algorithm"], defaults["stop"]["updates"]
    torch.set_num_threads(1)
    d3rlpy.seed(seed)
    start, logs = time.process_time(), minari.MinariDataset(dataset(name) / "data")
    episodes = [
        d3rlpy.dataset.Episode(
            each.observations[:-1].astype("f4"),
            each.actions.reshape(len(each), -1),
            each.rewards[:, None].astype("f4"),
            bool(each.terminations[-1]),
        )
        for each in logs
    ]
    data = d3rlpy.dataset.ReplayBuffer(d3rlpy.dataset.InfiniteBuffer(), episodes=episodes)
    lr, encoder = float(settings["lr"]), d3rlpy.models.VectorEncoderFactory([128, 128])
    shared = {"batch_size": settings["batch_size"], "observation_scaler": preprocessing.StandardObservationScaler()}
    if isinstance(space := logs.action_space, Discrete):
        config = algos.DiscreteBCConfig(learning_rate=lr, encoder_factory=encoder, **shared)
    else:
        shared["action_scaler"] = preprocessing.MinMaxActionScaler(space.low, space.high)
        if algorithm == "bc":
            config = algos.BCConfig(learning_rate=lr, encoder_factory=encoder, **shared)
        else:
            shared |= {f"{part}_encoder_factory": encoder for part in ("actor", "critic", "value")}
            shared["reward_scaler"] = preprocessing.ReturnBasedRewardScaler(multiplier=1000.0)
            config = algos.IQLConfig(actor_learning_rate=lr, critic_learning_rate=lr, tau=settings["tau"], **shared)
    model = config.create()
    model.fit(data, updates, updates, logger_adapter=d3rlpy.logging.NoopAdapterFactory(), show_progress=False)
    found = {"cpu_s": time.process_time() - start, "updates": updates}
    return found | mean_return(name, lambda obs: model.predict(obs.astype("f4")))


if __name__ == "__main__":
    with contextlib.redirect_stdout(sys.stderr):
        result = main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
    print(json.dumps(result))
