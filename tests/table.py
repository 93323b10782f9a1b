"""One row for each script. Adding a row puts a script under all the shared tests."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Row:
    actions: str  # the kinds of action space that it takes: box, discrete, multi
    smoke: str  # flags of a task that it learns in seconds
    threshold: float  # the return that it must reach there; measure_thresholds.py shows the margin
    pixels: bool = False


PENDULUM = "--env-id Pendulum-v1 --total-timesteps 8000 --gamma 0.95 --tau 0.02 --hidden-size 64 --batch-size 64"
PENDULUM += " --learning-starts 500"
CATCH = "--env-id envs:Catch-v0 --screen-size 36 --conv-channels 8 --hidden-size 64 --learning-rate 2e-3 --gamma 0.9"
CATCH_REPLAY = CATCH + " --total-timesteps 5000 --learning-starts 200 --target-network-frequency 100 --eval-epsilon 0"
CARTPOLE = "--env-id CartPole-v1 --total-timesteps 40000"

TABLE = {
    "reinforce": Row("box discrete multi", CARTPOLE + " --learning-rate 3e-3", 300),
    "a2c": Row("box discrete multi", CARTPOLE, 300),
    "acktr": Row("box discrete multi", CARTPOLE + " --num-envs 8", 300),
    "ppo_discrete": Row("discrete multi", CARTPOLE + " --learning-rate 1e-3", 300),
    "ppo_continuous": Row(
        "box",
        "--env-id Pendulum-v1 --total-timesteps 80000 --gamma 0.9 --learning-rate 3e-3"
        " --num-envs 32 --num-minibatches 4",
        -500,
    ),
    "ppo_lstm": Row(
        "box discrete multi",
        "--env-id envs:Recall-v0 --total-timesteps 20000 --num-steps 32 --num-minibatches 1 --learning-rate 3e-3",
        0.95,
    ),
    "ppo_atari": Row("discrete", CATCH + " --total-timesteps 15000 --num-steps 16 --num-minibatches 2", 0.7, True),
    "dqn": Row(
        "discrete",
        "--env-id CartPole-v1 --total-timesteps 20000 --learning-starts 500 --learning-rate 2e-3 --train-frequency 4"
        " --target-network-frequency 100 --exploration-fraction 0.2 --batch-size 64 --n-step 10",
        200,
    ),
    "dqn_atari": Row("discrete", CATCH_REPLAY + " --exploration-fraction 0.3", 0.7, True),
    "rainbow_atari": Row("discrete", CATCH_REPLAY + " --n-atoms 11 --v-min=-1 --v-max 1", 0.7, True),
    "dqfd": Row("discrete", "--env-id envs:Lock-v0 --total-timesteps 1000 --pretrain-updates 200", 1),
    "ddpg": Row("box", PENDULUM + " --learning-rate 2e-3", -500),
    "td3": Row("box", PENDULUM + " --learning-rate 2e-3", -500),
    "sac": Row("box", PENDULUM + " --policy-lr 2e-3 --q-lr 2e-3", -500),
    "sac_ae": Row(
        "box",
        "--env-id envs:Aim-v0 --total-timesteps 2000 --learning-starts 200 --action-repeat 1 --frame-stack 1"
        " --gamma 0.5 --screen-size 16 --conv-channels 8 --latent-size 16 --hidden-size 64 --batch-size 32"
        " --alpha 0.02",
        7.5,
        True,
    ),
}

# Every script takes those of these flags that it has, for a run of a fraction of a second.
TINY = {
    "total_timesteps": 96,
    "num_envs": 2,
    "num_steps": 8,
    "num_minibatches": 2,
    "update_epochs": 2,
    "learning_starts": 16,
    "train_frequency": 4,
    "batch_size": 4,
    "buffer_size": 40,
    "target_network_frequency": 20,
    "pretrain_updates": 6,
    "hidden_size": 8,
    "latent_size": 4,
    "screen_size": 36,
    "conv_channels": 2,
    "n_atoms": 5,
    "action_repeat": 1,
    "eval_episodes": 1,
    "eval_every": 0,
    "device": "cpu",
}
