"""Train d3rlpy's IQL on an .npz log, with the settings of iql.py, and write its policy as TorchScript.

d3rlpy pins an older Gymnasium, so run this file in a venv of its own: pip install d3rlpy
"""

import argparse

import numpy as np
import torch


def train(log: str, policy: str, updates: int, seed: int) -> None:
    """The networks, the batch, the step size, the expectile and the weights are the same by default."""
    import d3rlpy
    from d3rlpy import optimizers, preprocessing

    torch.set_num_threads(1)
    d3rlpy.seed(seed)
    config = d3rlpy.algos.IQLConfig(
        actor_optim_factory=optimizers.AdamFactory(lr_scheduler_factory=optimizers.CosineAnnealingLRFactory(updates)),
        observation_scaler=preprocessing.StandardObservationScaler(),
        action_scaler=preprocessing.MinMaxActionScaler(),
        reward_scaler=preprocessing.ReturnBasedRewardScaler(multiplier=1000),
    )
    learner = config.create()
    learner.fit(
        d3rlpy.dataset.MDPDataset(**np.load(log)),
        n_steps=updates,
        n_steps_per_epoch=updates,
        logger_adapter=d3rlpy.logging.NoopAdapterFactory(),
        show_progress=False,
    )
    learner.save_policy(policy)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", help="an .npz file with D4RL's keys")
    parser.add_argument("policy", help="the .pt file to write")
    parser.add_argument("--updates", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=1)
    train(**vars(parser.parse_args()))
