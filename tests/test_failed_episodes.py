"""What is said of a policy claims nothing from episodes in which the simulator failed."""

from dataclasses import fields

from trimtab.monitor.evaluation import Evaluation
from trimtab.monitor.standing import Standing
from trimtab.monitor.verdict import Verdict


def episodes(total, length, success, failures):
    each = {"returns": total, "scores": total, "lengths": length, "successes": success}
    each |= {"capped": False, "terminated": success, "last_rewards": 1, "agents": {}, "errors": ""}
    columns = {name: [value] * len(failures) for name, value in each.items()}
    columns |= {"failures": failures, "seeds": list(range(len(failures)))}
    return Evaluation(**{field.name: [] for field in fields(Evaluation)} | columns)


def test_a_reward_is_not_blamed_for_waiting_on_the_returns_of_failed_episodes():
    def is_blamed(own_failures, rivals_failures):
        waits, wins = episodes(30, 30, False, own_failures), episodes(6, 1, True, rivals_failures)
        return "putting off success" in " ".join(Verdict(waits, {"random": wins}).lines)

    assert is_blamed([0, 0], [0, 0])
    assert is_blamed([0, 0], [0, 1])
    assert not is_blamed([0, 1], [0, 0])
    assert not is_blamed([0, 0], [1, 1])


def test_a_policy_is_not_said_to_have_caused_a_failure():
    flaws = Standing.of(episodes(1, 5, False, [1, 0, 0, 0])).flaws
    assert flaws == "met a simulator failure in 25% of episodes"
