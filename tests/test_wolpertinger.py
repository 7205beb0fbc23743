"""The searches against brute force, and runs that choose among listed actions."""

import itertools
import runpy
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest
from by_hand import assert_close, doubled, head
from gymnasium import spaces
from helpers import EXAMPLES, assert_same_agent, replay
from hypothesis import given, settings
from hypothesis import strategies as st
from test_updates import ACTOR, CRITIC, SPEC, q_values, random_batch
from toys import Toy, box

import trimtab
from trimtab.core.types import Clock
from trimtab.envs.spaces import ActionTable, action_set
from trimtab.learners.wolpertinger import Wolpertinger
from trimtab.nets.index import IndexSearch
from trimtab.nets.search import ExactSearch, GridSearch, Query, grid_counts
from trimtab.spaces.actions import Choices
from trimtab.store.tables.matrix import read_matrix
from trimtab.store.tables.sheet import Hints

RNG = np.random.default_rng(0)


def distances(search, points, compiled=False):
    found = (jax.jit(search.__call__) if compiled else search)(Query(points, (), ()))
    return np.linalg.norm(found.units - points[:, None], axis=-1)


def brute_force(units, points, k):
    return np.sort(np.linalg.norm(units - points[:, None].astype(float), axis=-1), 1)[:, :k]


@settings(max_examples=40)
@given(counts=st.lists(st.integers(2, 9), min_size=1, max_size=3), k=st.integers(1, 100))
def test_a_grid_gives_the_true_neighbors(counts, k):
    units = np.array(list(itertools.product(*(np.linspace(-1, 1, n) for n in counts))))
    points = RNG.uniform(-1.2, 1.2, (20, len(counts))).clip(-1, 1).astype(np.float32)
    search = GridSearch(tuple(counts), min(k, len(units)))
    assert_close(distances(search, points, compiled=k % 10 == 0), brute_force(units, points, k))


def test_a_grid_covers_every_free_dimension():
    assert grid_counts(10**6, [True] * 6) == (10,) * 6
    assert grid_counts(10**6, [True, False, True, True, True]) == (32, 1, 32, 31, 31)


@pytest.mark.parametrize(("count", "size"), [(10_000, 1), (500, 7), (30_000, 3)])
@pytest.mark.parametrize("compiled", [False, True])
def test_exact_search(count, size, compiled):
    choices = Choices.of(RNG.normal(size=(count, size)) * 10.0 ** np.arange(size), 0, (), "int64")
    points = RNG.uniform(-1, 1, (9, size)).astype(np.float32)
    found = distances(ExactSearch(choices, 6), points, compiled)
    assert_close(found, brute_force(choices.units, points, 6))


def test_the_index_has_the_recall_that_it_reports():
    choices = Choices.of(RNG.normal(size=(5_000, 6)), 0, (), "int64")
    points = RNG.uniform(-0.7, 0.7, (300, 6)).astype(np.float32)
    radius = brute_force(choices.units, points, 10)[:, -1:] + 1e-6
    rough, fine = (IndexSearch(choices, 10, recall) for recall in (0.1, 0.97))
    assert rough.recall < 0.97 <= fine.recall
    assert (distances(fine, points, compiled=True) <= radius).mean() > 0.94
    assert (distances(rough, points) <= radius).mean() < 0.94


@pytest.mark.parametrize("k", [1, 5, 40])
def test_the_target_is_the_best_candidate_of_the_next_state(k):
    choices = Choices.of(RNG.normal(size=(40, 2)), 0, (), "int64")
    critic = replace(CRITIC, action_embedding=None, hidden=(32, 16))
    learner = Wolpertinger(
        SPEC, actor=ACTOR, critic=critic, target_noise=0, search=ExactSearch(choices, k)
    )
    state, other, batch = learner.init(RNG), learner.init(RNG), random_batch(0)
    state = state._replace(target_actor=other.target_actor, target_critics=other.target_critics)
    targets, ahead = doubled(state.target_critics), []
    for observation in batch.next_observation[:, None]:
        point = np.tanh(head(doubled(state.target_actor), "action", observation))
        near = choices.units[np.linalg.norm(choices.units - point, axis=1).argsort()[:k]]
        values = q_values(targets, observation.repeat(k, 0), near)
        ahead.append(values[:, values[0].argmax()].min())
    values = q_values(doubled(state.critics.weights), batch.observation, batch.action)
    errors = jax.jit(learner.update)(
        state, batch._replace(huber=()), jax.random.key(0), Clock(0, 0, 0.0)
    )[1]
    assert_close(errors, abs(values - batch.reward - batch.discount * ahead).max(0))


class Picky(Toy):
    """Takes only what its space holds, and pays the action."""

    observation_space = spaces.Dict({"room": spaces.Discrete(3, start=1), "cue": box(2)})

    def __init__(self, allowed=None):
        super().__init__(length=5)
        self.allowed = allowed
        self.action_space = box(2, 9.0) if allowed else spaces.Discrete(30, start=-4)

    def observe(self):
        return {"room": 1 + self.t % 3, "cue": self.np_random.uniform(-1, 1, 2)}

    def pay(self, action):
        assert self.action_space.contains(action)
        assert self.allowed or isinstance(action, np.int64)
        assert not self.allowed or action.tolist() in np.float32(self.allowed).tolist()
        return action.sum()


OBSERVATION = {"room": 2, "cue": [0.3, -0.2]}
EMBEDDINGS = RNG.normal(size=(30, 3))


@pytest.mark.slow
def test_all_is_brute_force_and_one_is_the_nearest(train):
    np.save("items.npy", EMBEDDINGS)
    for k in 1, "all":
        run = train("wolpertinger", Picky, out=f"k{k}", embeddings="items.npy", k=k)
        policy, rows = run.policy(), replay(run.path)
        units = 2 * (EMBEDDINGS - EMBEDDINGS.min(0)) / np.ptp(EMBEDDINGS, axis=0) - 1
        assert_close(rows["action"][:, 0], units[rows["reward"][:, 0].astype(int) + 4])
        weights = doubled(policy.weights)
        critic = {name[7:]: w for name, w in weights.items() if name.startswith("critic/")}
        for cue in RNG.uniform(-1, 1, (20, 2)):
            x = ([[*cue, 0, 1, 0]] - weights["observation.mean"]) * weights["observation.scale"]
            nearness = -np.linalg.norm(units - np.tanh(head(weights, "action", x)), axis=1)
            scores = nearness if k == 1 else head(critic, "value", x.repeat(30, 0), units)
            assert policy({"room": 2, "cue": cue}) == scores.argmax() - 4


@pytest.mark.slow
@pytest.mark.parametrize("search", ["exact", "index"])
def test_resume_is_exact_though_the_file_is_gone(train, search):
    np.savetxt("items.txt", EMBEDDINGS)
    own = {"embeddings": "items.txt", "k": 0.2, "search": search, "horizon": 200, "n_step": 2}
    own |= {"priority": {"kind": "per"}, "parameter_noise": {"distance": 0.2}, "base": "ddpg"}
    whole = train("wolpertinger", Picky, out="whole", **own)
    part = train("wolpertinger", Picky, steps=103, **own)
    Path("items.txt").unlink()
    assert_same_agent(whole.path, trimtab.resume(part.path, steps=200, quiet=True).path)
    assert part.evaluate(2) == whole.evaluate(2)
    assert "Comparing 6 of 30 actions" in (whole.path / "log.txt").read_text()


def test_random_actions_are_random_though_all_are_compared(train):
    run = train("wolpertinger", Picky, k="all", steps=900, warmup=900)
    counts = np.unique(replay(run.path)["reward"], return_counts=True)[1]
    assert len(counts) == 30
    assert 12 < counts.min() < counts.max() < 52
    assert "noise cannot explore" in (run.path / "log.txt").read_text()


def test_a_search_too_bulky_to_compile_is_made_on_the_host():
    search = ExactSearch(Choices.of(RNG.normal(size=(20_000, 2)), 0, (), "int64"), 1)
    points = search.choices.units[:900]
    found = jax.jit(search)(Query(points, np.zeros((900, 1)), np.ones(900, bool)))
    assert found.sent.ravel().tolist() == list(range(900))


def test_the_scale_of_embeddings_does_not_matter(train):
    np.save("plain.npy", EMBEDDINGS)
    np.save("odd.npy", EMBEDDINGS * [1e-4, 1, 1e5] + [0, 1800, 0])
    runs = [train("wolpertinger", Picky, out=n, embeddings=f"{n}.npy") for n in ("plain", "odd")]
    assert_same_agent(runs[0].path, runs[1].path, tolerance=1e-4)


@pytest.mark.slow
def test_allowed_actions_arrive_as_they_were_written(train):
    allowed = [[0.1, 7], [-3.3, 7.5], [8.7, -2]]
    Path("allowed.csv").write_text("left;right\n0,1;7\n-3,3;7,5\n8,7;-2\n")
    Path("log.csv").write_text(
        "cue_0,cue_1,room,action_0,action_1,reward\n" + "0,0,1,8.7,-2,1\n" * 3
    )
    own = {"allowed_actions": "allowed.csv", "demonstrations.load": "log.csv", "workers": 1}
    run = train("wolpertinger", Picky, env_kwargs={"allowed": allowed}, **own)
    assert run.policy()(OBSERVATION).tolist() in np.float32(allowed).tolist()


def test_a_grid_in_the_device_loop(train):
    run = train("wolpertinger", "trimtab/Pendulum-v0", grid=5, k=2)
    assert set(replay(run.path)["action"].ravel()) == {-1, -0.5, 0, 0.5, 1}
    assert run.policy()([1, 0, 0]) in (-2, -1, 0, 1, 2)


def test_own_candidates(train):
    np.save("items.npy", 100 + EMBEDDINGS)
    calls = []

    def by_room(observation, point, k):
        calls.append((observation["room"], observation["cue"].shape, k, 90 < point.min() < 110))
        return range(5 * observation["room"], 6 * observation["room"])

    run = train("wolpertinger", Picky, embeddings="items.npy", candidates=by_room, k=4)
    assert set(calls) == {(room, (2,), 4, True) for room in (1, 2, 3)}
    assert len(calls) > 160 * 16  # Targets ask too.
    rows = replay(run.path)
    assert (rows["reward"] // 5 == 1 + rows["observation"][..., 2:].argmax(-1)).all()
    assert trimtab.load_policy(run.path, candidates=by_room)(OBSERVATION) in (10, 11)
    with pytest.raises(trimtab.UsageError, match="candidates=function"):
        trimtab.load_policy(run.path)
    for answer, message in ([], "1 to k"), ([26], "26, which is not one of the 30"), (3, "list"):
        with pytest.raises(trimtab.RunError, match=message):
            trimtab.load_policy(run.path, candidates=lambda *_, a=answer: a)(OBSERVATION)


def test_the_recommender_example(train):
    file = EXAMPLES / "recommender.py"
    example = runpy.run_path(file)
    own = {
        "embeddings": example["write_embeddings"](Path("items.csv")),
        "candidates": f"{file}:in_stock",
    }
    run = train("wolpertinger", f"{file}:Shop", **own)
    assert run.policy()(np.ones(6)) in example["STOCKED"]


@pytest.mark.parametrize(
    "text",
    [
        "1.5,2\n3,-4\n",
        "\ufeffMy items\r\n\r\nx;y;\r\n1,5;2;\r\n;;\r\n3;-4;\r\n",
        "# saved by numpy\n1.5e+00 2.0e+00\n3.0e+00 -4.0e+00",
        "# id,x,y\n1,3,-4\n0,1.5,2\n# the end",
        "Unnamed: 0,x,y\n1,3,-4\n0,1.5,2\n",
        ",x,y,item_id,notes\n0,3,-4,1,\n1,1.5,2,0,\n",
        ",0,1\n0,1.5,2\n1,3,-4\n",
        'ID\tx\ty\n8\t"3"\t-4\n7\t1.5\t2\n',
    ],
)
def test_files_as_people_save_them(text):
    Path("file.csv").write_text(text)
    ((rows, _),), doubt = read_matrix(Path("file.csv"), Hints())
    assert (rows.tolist(), doubt) == ([[1.5, 2], [3, -4]], "")


@pytest.mark.parametrize(
    ("text", "size", "expected"),
    [("0,5\n1,25\n", 1, [[0.5], [1.25]]), ("0,5\n1,25\n", 2, [[0, 5], [1, 25]])],
)
def test_the_space_settles_what_a_file_leaves_open(text, size, expected):
    Path("file.csv").write_text(text)
    ((first, _), (second, _)), doubt = read_matrix(Path("file.csv"), Hints())
    table = ActionTable(first, "file.csv", None, (second,), doubt)
    space = spaces.Box(0, 30, (size,))
    assert action_set(space, table, None, None).table.tolist() == expected


@pytest.mark.parametrize(
    ("text", "own", "message"),
    [
        ("1,2\n" * 29, {}, "29 rows for 30 actions: row 29 .* is missing"),
        ("x,y\n1,2\n1,2,3\n1,2", {}, "line 3: it has 3 cells"),
        ("nan,nan\n1,2\n", {}, "line 1: .* 'nan', not a finite"),
        ("NA,NA\n1,2\n", {}, "line 1: .* 'NA', not a finite"),
        ("0,1\n0.5,2\n", {}, "may be a header"),
        ("price\n1,5\n3,25\n", {}, "one number or two"),
        ("1,-2\n,2\n", {}, "line 2: .* '', not a finite"),
        ("id,x\n0,1\n0,2\n", {}, "each id once"),
        ("1,2\n" * 30, {"grid": 9}, "Set one of them"),
        ("1,-2\n" * 30, {"k": 2.5}, "whole number"),
        ("1,-2\n" * 30, {"actuator_noise": 0.1}, "does not apply"),
        ("1,2\n", {"env": "Pendulum-v1"}, "belongs in allowed_actions"),
        ("1\n3\n", {"env": "Pendulum-v1", "embeddings": None, "allowed_actions": "f.csv"}, "row 1"),
        ("", {"env": "Pendulum-v1", "embeddings": None}, "Set grid"),
    ],
)
def test_refusals(train, text, own, message):
    Path("f.csv").write_text(text)
    with pytest.raises(trimtab.UsageError, match=message):
        train("wolpertinger", **{"env": Picky, "embeddings": "f.csv"} | own)
