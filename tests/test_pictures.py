"""Reading pictures, the encoder's arithmetic, and stacks in replay."""

import itertools
from functools import cache

import jax
import numpy as np
import pytest
from by_hand import Adam, assert_close, dense, doubled, head
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import signal
from test_replay import BLOCK, ENVS, EPISODES, GAP, SHOWN, TICKS, episode, evaluator, stacked
from test_updates import ACTOR, CRITIC, EPSILON

import trimtab
from trimtab.agent.preprocessor import Preprocessor
from trimtab.core.types import Batch, Clock, Goals, Spec
from trimtab.envs.pixels import Pixels
from trimtab.envs.spaces import observation_fields
from trimtab.learners import TD3
from trimtab.nets.convolution import convolve
from trimtab.nets.vision import Encoder
from trimtab.replay import frames
from trimtab.replay.buffer import Buffer
from trimtab.replay.demonstrations import Demonstrations
from trimtab.replay.elite import Elite
from trimtab.replay.hindsight import Hindsight
from trimtab.replay.priorities import Priorities
from trimtab.replay.returns import Returns
from trimtab.replay.update_schedule import UpdateSchedule
from trimtab.spaces.layout import Layout

PICTURE = np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint8)


def seen(picture, white=255, **settings):
    space = spaces.Box(0, white, picture.shape, picture.dtype)
    (field,) = observation_fields(space, Pixels(**settings), ())
    flat = field.encode(picture, (), "")
    assert (flat == jax.jit(field.camera)(picture).ravel()).all()
    return flat.reshape(field.camera.output)


def test_every_layout_and_unit_gives_the_same_picture():
    assert (seen(PICTURE) == PICTURE).all()
    assert (seen(PICTURE.transpose(2, 0, 1)) == PICTURE).all()
    assert (seen(np.float32(PICTURE / 255), white=1) == PICTURE).all()
    assert (seen(PICTURE[..., 0]) == PICTURE[..., :1]).all()
    assert (seen(np.stack([PICTURE, ~PICTURE])) == np.dstack([PICTURE, ~PICTURE])).all()
    assert seen(PICTURE, layout="channels_first").shape == (30, 3, 20)


def test_crop_shrink_and_grey():
    assert (seen(PICTURE, crop=(2, 5, 10, 8)) == PICTURE[2:12, 5:13]).all()
    means = PICTURE.repeat(7, 0).repeat(4, 1).reshape(7, 20, 4, 30, 3).mean((1, 3))
    assert abs(seen(PICTURE, size=(7, 4)) - means).max() <= 1
    assert abs(seen(PICTURE, grey=True)[..., 0] - PICTURE @ [0.299, 0.587, 0.114]).max() < 1.5
    assert seen(PICTURE, size=(25,)).shape == (20, 25, 3)


@pytest.mark.parametrize(
    ("picture", "settings", "message"),
    [
        (np.zeros((16, 16, 16), np.uint8), {}, "could come first or last"),
        (PICTURE, {"crop": (15, 0, 10, 10)}, "within the 20×30"),
        (np.zeros((4, 20, 20), np.uint8), {"grey": True}, "4 channels"),
        (np.float32(PICTURE), {"white": 1}, "should range from 0 to 1, got 0 to 255"),
        (np.float32(PICTURE / 255), {}, "should range from 0 to 255, got 0 to 1"),
    ],
)
def test_doubtful_pictures_are_refused(picture, settings, message):
    with pytest.raises(trimtab.UsageError, match=message):
        seen(picture, **settings)


def correlated(x, weight, stride):
    planes = [
        signal.correlate(x, kernel[None], "valid", "direct")
        for kernel in weight.transpose(3, 0, 1, 2)
    ]
    return np.concatenate(planes, -1)[:, ::stride, ::stride]


@pytest.mark.parametrize("stride", [1, 2])
def test_convolutions_and_their_gradients(stride):
    rng = np.random.default_rng(0)
    x, weight = (rng.standard_normal(shape, np.float32) for shape in [(2, 8, 9, 3), (3, 3, 3, 4)])
    assert_close(convolve(x, weight, stride), correlated(x, weight, stride))

    def reference(x, weight, stride):
        forms = ("NHWC", "HWIO", "NHWC")
        return jax.lax.conv_general_dilated(x, weight, (stride,) * 2, "VALID", None, None, forms)

    ours, theirs = (
        jax.jit(jax.grad(lambda *xs, f=f: jax.numpy.sin(f(*xs, stride)).sum(), (0, 1)))(x, weight)
        for f in (convolve, reference)
    )
    assert_close(dict(enumerate(ours)), dict(enumerate(theirs)))


def test_a_shift_moves_each_stack_as_one_and_repeats_the_edge():
    encoder = Encoder(Layout(2, 0, 0, ((20, 30, 3),)), shift=2)
    pixels = np.tile(np.stack([PICTURE, ~PICTURE]).reshape(2, -1), (400, 1, 1))
    padded = np.pad(np.dstack([PICTURE, ~PICTURE]), [(2, 2), (2, 2), (0, 0)], "edge")
    possible = {padded[y : y + 20, x : x + 30].tobytes() for y, x in np.ndindex(5, 5)}
    (images,) = encoder.shifted(pixels, jax.random.key(0))
    assert {image.tobytes() for image in np.array(images)} == possible


def test_only_the_critics_loss_trains_the_encoder():
    rng, layout = np.random.default_rng(0), Layout(2, 0, 1, ((7, 8, 1),))
    preprocessor = Preprocessor(layout, Encoder(layout, depth=2, width=1 / 16, features=3, shift=0))
    td3 = TD3(Spec(5, 1), actor=ACTOR, critic=CRITIC, target_noise=0, policy_delay=1)
    state, preprocessing = td3.init(rng), preprocessor.init(rng, td3)
    numbers = rng.standard_normal((2, 6, 2), np.float32)
    action, reward = rng.uniform(-1, 1, (2, 6, 1)).astype(np.float32)
    pictures = rng.integers(0, 256, (6, 2, 2, 56), np.uint8)
    batch = Batch(numbers[0], action, reward[:, 0], numbers[1], 0.9, pictures=pictures)
    update = jax.jit(
        lambda state, *rest: preprocessor.update(td3, state, preprocessing, on_device, *rest)
    )
    on_device = batch._replace(action=jax.numpy.asarray(action))
    clock, encoder = Clock(0, 0, 0.0), doubled(preprocessing.encoder.weights)

    def view(at):
        x = pictures[:, at].reshape(6, 2, 7, 8).transpose(0, 2, 3, 1) / 255 - 0.5
        for name, stride in ("encoder/picture0/conv0", 2), ("encoder/picture0/conv1", 1):
            x = np.maximum(
                correlated(x, encoder[f"{name}.weight"], stride) + encoder[f"{name}.bias"], 0
            )
        x = dense(encoder, "encoder/trunk", x.reshape(6, -1))
        x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
        x = np.tanh(x * encoder["encoder/norm.gain"] + encoder["encoder/norm.shift"])
        return np.hstack([numbers[at], x])

    def values(observation, action):
        critics = doubled(state.critics.weights).values()
        return np.array([head(q, "value", observation, action)[:, 0] for q in critics])

    ahead = np.tanh(head(doubled(state.actor.weights), "action", view(1)))
    target = reward[:, 0] + 0.9 * values(view(1), ahead).min(0)
    adam = Adam(encoder, CRITIC.learning_rate, EPSILON)
    loss = adam.minimize(lambda: ((values(view(0), action) - target) ** 2).mean(1).sum())
    (_, _, metrics), trained = update(state, jax.random.key(0), clock)
    assert_close(metrics["critic_loss"], loss)
    assert_close(trained.weights, encoder)


STACK = 3


def stack_of(step, ahead=0):
    """Each frame spells (environment, episode, step)."""
    times = np.maximum(np.arange(1 - STACK, 1) + step.t + ahead, 0)
    return np.array([[step.env % 256, step.episode % 256, t] for t in times], np.uint8)


def filmed(step):
    return step.row()._replace(pictures=np.stack([stack_of(step), stack_of(step, 1)]))


DEMONSTRATED = episode(SHOWN, 0, 5, True)


@cache
def compiled(extras, n_step, gaps):
    shown = [frames.newest(stacked(list(map(filmed, DEMONSTRATED))))]
    buffer = Buffer(
        Spec(5, 1, ENVS, gaps, info=1),
        UpdateSchedule(900, 1 / (ENVS * BLOCK), 0, BLOCK),
        Returns(0.5, n_step),
        steps=None,
        priorities=Priorities("per") if "priorities" in extras else None,
        hindsight=Hindsight(Goals(slice(3, 4), (slice(4, 5),), evaluator), "future")
        if "hindsight" in extras
        else None,
        elite=Elite(TICKS - BLOCK, [], episodes=2, share=0.2) if "stores" in extras else None,
        demonstrations=Demonstrations(shown, share=0.1) if "stores" in extras else None,
        picture_stack=STACK,
        margin=STACK - 1,
        capacity=TICKS * ENVS,
    )

    def record_and_read(memory, block, clock):
        memory = buffer.record(memory, block, clock)
        drawn = buffer.draw(memory, jax.random.key(clock.tick, impl="rbg"), clock)
        return memory, buffer.read(memory, jax.tree.map(lambda x: x[0], drawn), clock)[0]

    return buffer, jax.jit(record_and_read)


@pytest.mark.parametrize(
    ("extras", "n_step", "gaps"),
    [
        ("", 1, False),
        ("", 3, True),
        ("priorities", 3, False),
        ("hindsight", 3, False),
        ("priorities hindsight stores", 4, True),
    ],
)
@settings(max_examples=5)
@given(plans=st.lists(EPISODES, min_size=ENVS, max_size=ENVS))
def test_stacks_match_the_model(extras, n_step, gaps, plans):
    buffer, record_and_read = compiled(extras, n_step, gaps)
    ticks, columns, memory = 3 * TICKS, [[] for _ in plans], None
    for env, plan in enumerate(plans):
        for number, (length, terminates) in zip(range(ticks), itertools.cycle(plan)):
            length = min(length, buffer.elite.longest) if buffer.elite else length
            columns[env] += episode(env, number, length, terminates) + [GAP] * gaps
    by_name = {step[:3]: step for steps in (*columns, DEMONSTRATED) for step in steps}
    for tick in range(0, ticks, BLOCK):
        now = tick + BLOCK
        block = stacked([stacked([filmed(own[t]) for own in columns]) for t in range(tick, now)])
        memory, batch = record_and_read(memory or buffer.init(block), block, Clock(tick, 0, 0.0))
        assert memory.rows.pictures.shape == (TICKS + BLOCK, ENVS, 2, 1, 3)
        steps = [by_name[tuple(name)] for name in np.array(batch.observation)[:, :3]]
        ends = np.array(batch.next_observation)[:, 2].astype(int)
        for step, end, pictures in set(
            zip(steps, ends, map(bytes, np.array(batch.pictures)), strict=True)
        ):
            assert pictures == bytes(np.stack([stack_of(step), stack_of(step, end - step.t)]))
        held = {step for own in columns for step in own[max(now - TICKS, 0) : now]}
        assert set(steps[: buffer.counts[0]]) == held - {GAP}
