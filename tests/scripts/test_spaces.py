"""Each script takes every observation and action that it should."""

import functools

import gymnasium as gym
import numpy as np
import pytest
import torch
from envs import Probe

only = pytest.mark.only


@pytest.mark.once(by=lambda script: "return flatten_observations(gym_make(" in script.source or script.name)
@only(lambda script: not script.pixels)
@pytest.mark.parametrize("obs", ["dict", "tuple", "discrete", "matrix"])
def test_any_observation_is_flattened(script, tmp_path, obs):
    run = script.train(tmp_path, **script.probe(obs=obs), total_timesteps=32)
    size = {"dict": 7, "tuple": 4, "discrete": 4, "matrix": 6}[obs]
    size += any(map(script.has, ["Crowd", "Games", "Machine", "central_critic"]))  # what goes in front
    size += (2 if script.has("central_critic") else 3) * (script.has("WithMask") or script.has("read_mask"))
    assert run.parts["envs"].obs.shape == (2, size) and run.finished


@pytest.mark.once(by=lambda script: script.has("make_atari_env") or script.name)
@only(lambda script: script.pixels and script.has("Frames"))
@pytest.mark.parametrize("obs", ["grey", "channels first", "planes", "float image"])
def test_any_image_is_accepted(script, tmp_path, obs):
    run = script.train(tmp_path, **script.probe(obs=obs), total_timesteps=32, round_pixels=True)
    frames = run.parts["envs"].obs
    assert frames.dtype == np.uint8 and frames.shape[-2:] == (36, 36) and frames.max() > 100


@only(lambda script: script.name == "dqfd")
def test_dqfd_takes_images_too(script, tmp_path):
    run = script.train(tmp_path, **script.probe(obs="image"))
    assert run.parts["replay"].demos.frames.dtype == np.uint8 and run.parts["envs"].obs.shape == (2, 4, 3, 36, 36)


def test_every_shape_of_action_arrives_as_the_env_declared_it(script, tmp_path):
    kinds = {"box": ["matrix", "scalar"], "discrete": ["shifted"], "multi": ["multi"]}
    unbounded = ["unbounded"] * script.has("Gaussian")
    for action in [kind for family in script.actions for kind in kinds[family]] + unbounded:
        script.train(tmp_path / action, **script.probe(action=action), total_timesteps=32)
        assert {taken.shape for env in Probe.made for taken in env.actions} == {Probe.made[0].action_space.shape}


@only("Rendered")
def test_an_env_without_images_is_rendered_and_its_actions_repeated(script):
    env = script.module.make_env(script.module.Args(env_id="Pendulum-v1", screen_size=32))
    reference = gym.make("Pendulum-v1")
    obs, _ = env.reset(seed=3)
    reference.reset(seed=3)
    next_obs, reward, *_ = env.step(np.float32([1]))
    assert obs.shape == (3, 3, 32, 32) and (next_obs[-1] != obs[-1]).any()
    assert reward == pytest.approx(sum(reference.step(np.float32([1]))[1] for _ in range(4)))


@only("NatureCNN", "screen_size")
def test_the_cnn_sees_pixels_up_to_1_unless_scaling_is_off(script):
    for flags, brightest in [({}, 1.0)] + [({"scale_pixels": False}, 255.0)] * script.has("scale_pixels"):
        agent, env, _ = script.agent(**flags, **script.known(dataset="") | script.probe(obs="image"))
        cnn, seen = next(m for m in agent.modules() if isinstance(m, script.module.NatureCNN)), []
        cnn.layers.register_forward_pre_hook(lambda _, inputs, seen=seen: seen.append(inputs[0].unique().tolist()))
        cnn(torch.full((1, *env.observation_space.shape), 255, dtype=torch.uint8))
        assert seen == [[brightest]]


def brightness_after_the_hidden_layer(script, **flags):
    """The root mean square of the hidden layer's input to its ReLU, for frames of noise whose own is 1 / sqrt(3)."""
    sizes = {"conv_channels": 32, "hidden_size": 64}
    agent, env, _ = script.agent(**sizes, **flags, **script.known(dataset="") | script.probe(obs="image"))
    cnn = next(m for m in agent.modules() if isinstance(m, script.module.NatureCNN))
    hidden = next(m for m in agent.modules() if isinstance(m, torch.nn.Linear) and m.in_features == cnn.size)
    frames = torch.randint(256, (32, *env.observation_space.shape), dtype=torch.uint8)
    return hidden(cnn(frames)).square().mean().sqrt().item()


@only("NatureCNN", "screen_size")
def test_an_image_does_not_fade_on_its_way_through_a_new_network(script):
    """A gain of sqrt(2) makes up for each ReLU, so about sqrt(2 / 3) arrives. Torch's weights leave mostly bias."""
    assert 0.5 < brightness_after_the_hidden_layer(script) < 1.2
    if script.known(orthogonal_init=False):
        assert brightness_after_the_hidden_layer(script, orthogonal_init=False) < 0.15


@only("scale_pixels")
def test_raw_pixels_keep_torchs_own_weights(script):
    raw = functools.partial(brightness_after_the_hidden_layer, script, scale_pixels=False)
    assert raw() == raw(orthogonal_init=False)
