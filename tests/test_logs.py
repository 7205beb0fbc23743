import csv
import io
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import openpyxl
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from toys import Aim

import trimtab
from trimtab.envs.source import Source
from trimtab.replay.demonstrations import Demonstrations
from trimtab.store.datasets.controller_log import Log

CLEAN = """\
obs,action,reward,terminated,truncated
0.5,0,1.5,0,0
1.5,10,2,1,0
2.5,7.5,3,0,1
3.5,,,,
"""
EXPECTED = [([0.5, 1.5], [-1, 1], [1.5, 2], True), ([2.5, 3.5], [0.5], [3], False)]


def recordings(path, **own):
    interface = Source(Aim, {"low": [0], "high": [10]}).open(1).description.interface
    return Log(Path(path), Demonstrations((), **own), interface.fields).recordings(interface)


def read(text, encoding="utf-8", **columns):
    Path("log.csv").write_bytes(text.encode(encoding))
    return [
        (r.frames[:2, 0].tolist(), r.actions[:, 0].tolist(), r.rewards.tolist(), r.terminated)
        for r in recordings("log.csv", **columns)
    ]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CLEAN, "utf-8"),
        (CLEAN.replace("truncated\n", "truncated\n°C,kW,-,-,-\n"), "utf-8"),
        (CLEAN.replace(",", ";").replace(".", ","), "utf-8-sig"),
        (CLEAN.replace(",", "\t").replace("\n", "\r\n"), "utf-16"),
        ("Kessel 3, März\n\n" + CLEAN.upper().replace("\n", "\n,,,,\n"), "cp1252"),
        (
            CLEAN.replace("obs,action", '"Obs [°C]", Action (kW)').replace(",1,0", ",TRUE,no"),
            "utf-8",
        ),
        ("\n".join(",".join(line.split(",")[::-1]) for line in CLEAN.splitlines()), "utf-8"),
        (
            "obs,action,reward,next_obs,terminated\n.5,0,1.5,1.5,0\n1.5,10,2,9,1\n2.5,7.5,3,3.5,0",
            "ascii",
        ),
    ],
)
def test_logs_as_people_save_them(text, encoding):
    assert read(text, encoding) == EXPECTED


def test_columns_can_be_named():
    text = CLEAN.replace("obs,action,reward", "level,valve,profit")
    names = {"observation_columns": ["level"], "action_columns": ["valve"]}
    assert read(text, reward_column="profit", **names) == EXPECTED


def trials(marker, labels):
    return f"{marker},obs,action,reward\n" + "".join(f"{k},{i},5,1\n" for i, k in enumerate(labels))


@pytest.mark.parametrize(
    ("marker", "labels"),
    [
        ("episode", [1, 1, 2, 2]),
        ("episode", ["a", "", "b", ""]),
        ("time", [-0.5, 1e-05, 0, 0.5]),
        ("Time", ["9:59:59", "10:00:00"] * 2),
        ("time", ["2026-01-31 23:59:59", "2026-02-01 00:00:00"] * 2),
    ],
)
def test_no_transition_joins_two_trials(marker, labels):
    assert read(trials(marker, labels)) == [([0, 1], [0], [1], False), ([2, 3], [0], [1], False)]


@pytest.mark.parametrize(
    ("times", "message"),
    [([0, 1, 3, 4, 7, 8], "unevenly sampled"), (["soon"] * 2, "line 2: time is")],
)
def test_times_that_cannot_order_the_rows_are_refused(times, message):
    with pytest.raises(trimtab.UsageError, match=message):
        read(trials("time", times))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("1.5,10", "1.5,11", r"line 3: action is 11, not within \[0, 10\]"),
        ("2.5,", "NaN,", "line 4: obs is empty, or NaN"),
        ("2.5,", ",", "line 4: obs is empty"),
        ("0,1.5,", "0,,", "line 2: reward is empty"),
        ("10,2,1,0", "10,2", "line 3: it has 3 cells"),
        ("2,1,0", "2,2,0", "line 3: terminated is 2"),
        ("obs,", "level,", "no column observation.*observation_columns"),
        ("terminated,truncated", "done,other", "could mean two things"),
        ("obs,action,reward,terminated,truncated\n", "", "no header"),
    ],
)
def test_a_bad_row_is_named(old, new, message):
    with pytest.raises(trimtab.UsageError, match=message):
        read(CLEAN.replace(old, new))


def observed(path="log.csv", **own):
    return [each.frames[:, 0].tolist() for each in recordings(path, **own)]


def spelled(number, decimal, group):
    marks = {",": group, ".": decimal}
    return "".join(marks.get(letter, letter) for letter in f"{number:,.3f}")


@settings(max_examples=60, report_multiple_bugs=False)
@given(
    values=st.lists(st.integers(-(10**9), 10**9), min_size=4, max_size=9),
    separator=st.sampled_from(",;\t|"),
    marks=st.sampled_from([(".", ""), (".", ","), (",", ""), (",", "."), (",", "\u00a0")]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    ending=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    dates=st.sampled_from(["%Y-%m-%dT%H:%M:%S", "%d.%m.%Y %H:%M:%S", "%m/%d/%Y %I:%M:%S %p"]),
    title=st.sampled_from([[], [["Kessel 3, März 2026"], []]]),
    direction=st.sampled_from([1, -1]),
    columns=st.permutations(range(5)),
    case=st.sampled_from([str.lower, str.upper]),
)
def test_one_table_in_any_dialect(
    values, separator, marks, quoting, ending, encoding, dates, title, direction, columns, case
):
    numbers, start = [value / 1_000 for value in values], datetime(2026, 1, 31, 23, 59, 58)
    rows = [
        [
            (start + timedelta(seconds=n)).strftime(dates),
            *(spelled(x, *marks) for x in (y, 7.5, -0.25)),
            "ok",
        ]
        for n, y in enumerate(numbers)
    ]
    header = list(map(case, ["Timestamp", "Obs (°C)", "Action", "Reward", "Quality"]))
    table = [[row[column] for column in columns] for row in [header, *rows[::direction]]]
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator, quoting=quoting, lineterminator=ending)
    writer.writerows(title + table)
    Path("log.csv").write_bytes(text.getvalue().encode(encoding))
    (episode,) = recordings("log.csv")
    assert episode.frames[:, 0].tolist() == numbers
    assert (episode.actions == 0.5).all()
    assert (episode.rewards == -0.25).all()


def test_the_decimal_mark_is_settled_by_the_whole_file_or_by_a_setting():
    text = "obs;action;reward\n1.250;5;1\n2.500;5;{}\n"
    for cell, expected in ("0,5", [1_250, 2_500]), ("0.5", [1.25, 2.5]):
        Path("log.csv").write_text(text.format(cell))
        assert observed() == [expected]
    Path("log.csv").write_text(text.format(1))
    with pytest.raises(trimtab.UsageError, match=r"Set demonstrations\.decimal to point or comma"):
        observed()
    assert observed(decimal="comma") == [[1_250, 2_500]]


@pytest.mark.parametrize(
    ("marker", "labels", "own", "expected"),
    [
        ("time", [3, 2, 1, 0], {}, [[3, 2, 1, 0]]),
        ("time", [0, 1, 2, 500, 501, 502], {}, [[0, 1, 2], [3, 4, 5]]),
        ("env_id", "ababab", {}, [[0, 2, 4], [1, 3, 5]]),
        ("Charge", "xxyy", {"episode_column": "charge"}, [[0, 1], [2, 3]]),
        ("time", [0, 0, 7, 1], {"time_column": None}, [[0, 1, 2, 3]]),
    ],
)
def test_rows_are_put_in_the_order_of_time(marker, labels, own, expected):
    Path("log.csv").write_text(trials(marker, labels))
    assert observed(**own) == expected


def test_workbooks_parquet_and_arrays():
    columns = {"time": [2, 1, 0], "obs": [0.5, 1.25, 1_250.0], "action": [5] * 3, "reward": [1] * 3}
    pl.DataFrame(columns).write_parquet("log.parquet")
    np.savez("log.npz", **columns)
    book = openpyxl.Workbook()
    times = [datetime(2026, 3, 1, 8, minute) for minute in columns["time"]]
    for row in (
        ["Line 3"],
        [],
        list(columns),
        *zip(*(columns | {"time": times}).values(), strict=True),
    ):
        book.active.append(row)
    book.save("log.xlsx")
    for name in "log.parquet", "log.npz", "log.xlsx":
        assert observed(name) == [[1_250, 1.25, 0.5]]
    Path("cut.xlsx").write_bytes(Path("log.xlsx").read_bytes()[:900])
    with pytest.raises(trimtab.UsageError, match=r"cut\.xlsx does not read as a table"):
        observed("cut.xlsx")


def test_a_function_gives_the_reward_from_any_columns():
    Path("log.csv").write_text(
        "trial,obs,action,Aim (m)\n1,1,5,4\n1,2,5,6\n1,3,5,0\n2,9,5,1\n2,8,5,0"
    )
    found = recordings("log.csv", reward=lambda now, after: after["obs"] - now["aim"])
    assert [each.rewards.tolist() for each in found] == [[-2, -3], [7]]
    with pytest.raises(trimtab.UsageError, match="reads aims, which the log lacks"):
        recordings("log.csv", reward=lambda now, after: now["aims"])


@pytest.mark.parametrize(
    ("first", "own", "message"),
    [
        ("0,1,-9999", {}, r"obs_2 reaches -9999, outside the observation space's \[-8, 8\]"),
        ("0,1,0", {"action_repeat": 4}, "set demonstrations.steps_per_row to 4"),
    ],
)
def test_a_log_that_does_not_fit_the_simulator_is_refused(train, first, own, message):
    Path("log.csv").write_text(f"obs_0,obs_1,obs_2,action,reward\n{first},0,1\n0,1,0,0,1\n")
    with pytest.raises(trimtab.UsageError, match=message):
        train(demonstrations={"load": "log.csv"}, **own)
    assert not Path("run").exists()


def test_ranges_under_the_header_are_no_readings():
    ranged = CLEAN.replace("truncated\n", "truncated\nLow,0,0,0,0\nHigh,10,9,1,1\n")
    assert read(ranged) == EXPECTED


def test_an_action_is_no_observation():
    with pytest.raises(trimtab.UsageError, match="as an observation and as an action"):
        read(CLEAN, observation_columns=["action"])


def test_percent_that_were_saved_as_fractions_are_refused():
    Path("log.csv").write_text("obs,action,reward\n1,0.45,1\n2,0.5,1\n3,0.55,1")
    interface = Source(Aim, {"low": [0], "high": [100]}).open(1).description.interface
    with pytest.raises(trimtab.UsageError, match="saved as fractions"):
        Log(Path("log.csv"), Demonstrations(()), interface.fields).recordings(interface)


def test_a_reward_function_reads_text_and_the_next_columns_of_a_last_step():
    text = "obs,action,next_obs,mode,terminated\n1,0,2,auto,0\n2,0,7,hand,1"
    ((*_, rewards, _),) = read(
        text, reward=lambda now, after: after["obs"] + (now["mode"] == "hand")
    )
    assert rewards == [2, 8]


ROWS = 600
NOISE = np.random.default_rng(0).normal(size=ROWS)


def write_with(**extra):
    """One trial whose observation counts its rows, beside other columns."""
    plain = {"obs": np.arange(ROWS), "action": np.full(ROWS, 5), "reward": np.ones(ROWS)}
    pl.DataFrame(plain | extra).write_csv("log.csv")


@pytest.mark.parametrize(
    "extra",
    [
        {"id": (0.1 * NOISE).round(2)},
        {"id": np.arange(ROWS), "unit": ["bar"] * ROWS},
        {"cycle": (50 + NOISE).round(1), "time": np.arange(ROWS)},
        {"T": (80 * np.exp(-np.arange(ROWS) / 1_800)).round(2)},
        {"T": (20 + NOISE).round(1), "Ts": (20 + NOISE.cumsum()).round(1)},
        {"t (°C)": np.linspace(80, 20, ROWS)},
        {"calibrated": ["2026-01-05 08:00"] * ROWS},
    ],
)
def test_a_measurement_is_taken_for_no_label_and_no_clock(extra):
    write_with(**extra)
    assert observed() == [list(range(ROWS))]


@pytest.mark.parametrize(
    ("extra", "setting"),
    [
        ({"id": (3 * NOISE).round()}, "episode_column"),
        ({"cycle": list("abcd") * (ROWS // 4)}, "episode_column"),
        ({"run": np.arange(ROWS) // 50 % 2}, "episode_column"),
        ({"T": np.linspace(80, 20, ROWS)}, "time_column"),
        ({"T": 80 - 60 * np.exp(-np.arange(ROWS) / 900)}, "time_column"),
        ({"t": np.random.default_rng(0).permutation(ROWS)}, "time_column"),
        ({"Klokke": np.arange(ROWS)[::-1]}, "time_column"),
        ({"time": (NOISE**2).cumsum(), "step": np.arange(ROWS)}, "time_column"),
        ({"time": np.repeat([1.0, 1.4], ROWS // 2).cumsum()}, "time_column"),
        ({"time": np.repeat([1, 10], [400, 200]).cumsum()}, "time_column"),
    ],
)
def test_a_doubt_about_a_label_or_a_clock_names_the_setting_that_settles_it(extra, setting):
    write_with(**extra)
    with pytest.raises(trimtab.UsageError, match=f"demonstrations.{setting}"):
        observed()
    assert observed(**{setting: None}) == [list(range(ROWS))]


@pytest.mark.parametrize(
    ("name", "first", "step"),
    [("time", 46_082, 1 / 1_440), ("time", 46_082, 60), ("time", 1.77e12, 6e4), ("t [min]", 0, 1)],
)
def test_the_period_is_in_seconds(name, first, step):
    write_with(**{name: first + step * np.arange(ROWS) / 2})
    interface = Source(Aim, {"low": [0], "high": [10]}).open(1).description.interface
    (log := Log(Path("log.csv"), Demonstrations(()))).recordings(interface)
    assert log.stated.period == 30


def test_rows_that_share_a_time_belong_to_different_trials():
    write_with(id=np.arange(ROWS) % 2, time=np.arange(ROWS) // 2)
    assert observed() == [list(range(0, ROWS, 2)), list(range(1, ROWS, 2))]


def write_successes(flag, labels=True):
    """Three episodes of five rows, each paid 1 on its last."""
    last = np.arange(15) % 5 == 4
    columns = {"obs": np.arange(15), "action": [5] * 15, "reward": last * 1.0}
    columns |= {"episode": np.arange(15) // 5} if labels else {}
    pl.DataFrame(columns | ({flag: last} if flag else {})).write_csv("log.csv")


def endings(path="log.csv", **own):
    return [(len(r.rewards), r.rewards.sum(), r.terminated) for r in recordings(path, **own)]


@pytest.mark.parametrize(
    ("flag", "labels"),
    [("done", True), ("next.done", True), ("success", True), ("success", False), ("Ziel", True)],
)
def test_a_last_reward_under_an_unknown_flag_is_refused_until_the_flag_is_named(flag, labels):
    write_successes(flag, labels)
    with pytest.raises(trimtab.UsageError, match=f"{flag}.*terminated_column"):
        endings()
    assert endings(terminated_column=flag) == [(5, 1, True)] * 3


@pytest.mark.parametrize("flag", [None, "truncated"])
def test_a_last_reward_is_dropped_only_on_request(flag):
    write_successes(flag)
    with pytest.raises(trimtab.UsageError, match="terminated_column"):
        endings()
    assert endings(terminated_column=None) == [(4, 0, False)] * 3


def test_a_last_reward_is_not_dropped_because_it_also_comes_within_an_episode():
    rows = np.arange(80)
    columns = {"obs": rows, "action": [5] * 80, "episode": rows // 10}
    pl.DataFrame(columns | {"reward": 1.0 * ((rows % 10 == 9) | (rows == 3))}).write_csv("log.csv")
    with pytest.raises(trimtab.UsageError, match="terminated_column"):
        endings()


def test_with_no_terminations_a_flag_still_keeps_episodes_apart():
    write_successes("terminated", labels=False)
    assert endings(terminated_column=None) == [(4, 0, False)] * 3


@pytest.mark.parametrize("has_success", [True, False])
@pytest.mark.parametrize("flagged_rows", [1, 2])
def test_lerobot_parquet_needs_no_column_named(has_success, flagged_rows):
    episode, frame = np.divmod(np.arange(15), 5)
    won = (frame == 4) & (episode != 1)
    columns = {
        "observation.image": [{"bytes": b"\x89PNG", "path": "a.png"}] * 15,
        "observation.state": [[float(n)] for n in range(15)],
        "action": [[5.0]] * 15,
        "timestamp": np.float32(frame / 30),
        "frame_index": frame,
        "episode_index": episode,
        "index": np.arange(15),
        "task_index": [0] * 15,
        "next.reward": np.float32(won),
        "next.done": frame > 4 - flagged_rows,
    }
    pl.DataFrame(columns | ({"next.success": won} if has_success else {})).write_parquet(
        "a.parquet"
    )
    assert endings("a.parquet") == [(5, 1, True), (4, 0, False), (5, 1, True)]


def test_columns_can_be_given_by_position():
    rows = [f"2026-03-01 08:{minute:02}:00;{minute},5;7,5;-1" for minute in (0, 1, 2, 47, 48)]
    own = {"observation_columns": ["2"], "action_columns": ["3"], "reward_column": "4"}
    for header in [], ["when;level;valve;profit"]:
        Path("log.csv").write_text("\n".join(header + rows))
        assert observed(**own) == [[0.5, 1.5, 2.5], [47.5, 48.5]]
    Path("log.csv").write_text("\n".join(rows))
    with pytest.raises(trimtab.UsageError, match="positions from 1 to 4"):
        observed(**own | {"observation_columns": ["0"]})


def test_unused_columns_of_parquet_may_hold_anything():
    columns = {
        "picture": [b"\xff\x00"] * 3,
        "id": [b"\xff", b"\xfe", b"\xff"],
        "ragged": [[1.0], [1.0, 2.0], []],
        "late": [None, [1.0, 2.0], [3.0, 4.0]],
        "nested": [[[1], [2, 3]]] * 3,
        "tags": [["a"], ["b", "c"], []],
        "nothing": [None] * 3,
        "wait": [timedelta(seconds=1)] * 3,
        "mode": pl.Series(["a", "b", "a"], dtype=pl.Enum(["a", "b"])),
        "obs": [[1.0], [2.0], [3.0]],
        "action": [[5.0], [5.0], None],
        "reward": [1, 1, None],
    }
    pl.DataFrame(columns).write_parquet("log.parquet")
    assert observed("log.parquet") == [[1, 2, 3]]
    with pytest.raises(trimtab.UsageError, match="ragged cannot be read, as it holds lists"):
        observed("log.parquet", observation_columns=["ragged"])


@pytest.mark.parametrize("unit", ["M8[s]", "M8[m]", "M8[D]", "M8[ns]", "m8[s]"])
def test_arrays_may_have_any_unit_of_time_and_anything_beside_them(unit):
    used = {"obs": np.arange(5, dtype=">f2"), "action": [5] * 5, "reward": [1] * 5}
    other = {"gains": np.eye(9), "notes": np.array([{}] * 5), "phasor": np.ones(5, complex)}
    other |= {"operator": np.array([b"M\xfcller"] * 5)}
    np.savez("log.npz", time=(1_000 * np.array([0, 1, 2, 50, 51])).astype(unit), **used, **other)
    assert observed("log.npz") == [[0, 1, 2], [3, 4]]
    np.savez("log.npz", **used | {"obs": np.arange(6)})
    with pytest.raises(trimtab.UsageError, match="has 6 rows, and the other arrays 5"):
        observed("log.npz")
