"""Models read from tables of edges, and changed afterwards."""

import jax
import numpy as np
import pytest

import jaxoff as jo
from tests.helpers import dense_values, public_data, random_tables, thin_estimate

TABLE = "state,action,next_state,probability,reward\n"
TABLE += "0,0,0,0.75,1\n0,0,2,0.25,-2\n0,1,1,1,0\n1,0,0,1,3\n"


def read(tmp_path, text, **options):
    (path := tmp_path / "edges.csv").write_text(text)
    return jo.read_model(path, 0.5, **options)


@pytest.mark.parametrize(
    "text", [TABLE, "My model\n\n" + TABLE.replace(",", ";").replace(".", ",").upper()]
)
def test_a_file_gives_its_model(tmp_path, text):
    mdp = read(tmp_path, text)
    assert mdp.available.tolist() == [[True, True], [True, False], [False, False]]
    assert mdp.to_dense()[0, 0].tolist() == [0.75, 0, 0.25]
    assert mdp.reward.tolist() == [[0.25, 0], [3, 0], [0, 0]]


def test_labels_and_other_names():
    table = {"from": ["b", "a"], "action": ["go"] * 2, "next_state": ["a", "a"], "reward": [1, 2]}
    table |= {"probability": [1, 1], "terminated": [False, True]}
    mdp = jo.read_model(table, 1, 1, columns={"state": "from"}, states=["a", "b"], actions=["go"])
    assert jo.value(mdp, [0, 0]) == 3


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("0.75", "0.7", "edges.csv: the probabilities of state 0, action 0 sum to 0.95"),
        ("0.75", "-1", "column 'probability'.*is no probability"),
        (",-2", ",", "column 'reward'.*missing"),
        ("\n1,0,0", "\n1.5,0,0", "column 'state'.*not an index"),
        ("\n0,0,0", "\non,0,0", "'on' is not an index from 0; list the labels"),
        ("reward", "pay", "no column 'reward'"),
        (TABLE[43:], "1,0,1,1,0\n", "start in state 0, which .* lacks"),
        (TABLE[42:], ",terminated\n0,0,1,1,0,no\n", "column 'next_state'.*does not terminate"),
    ],
)
def test_a_fault_is_named(tmp_path, old, new, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, TABLE.replace(old, new))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "discount", "best"), [("riverswim", 0.95, 6137.931464), ("inventory", 0.9, 219.401983)]
)
def test_published_tables(x64, name, discount, best):
    mdp = jo.read_model(public_data(f"mdp_{name}.csv"), discount)
    assert jo.solve(mdp).values[0] == pytest.approx(best, abs=1e-6)


def test_replacing_the_discount_reward_and_start():
    transition, reward, start, policy = random_tables(0)
    table = np.random.default_rng(0).normal(size=transition.shape)
    mdp = jo.MDP.from_dense(transition, table, 0.9)
    np.testing.assert_array_equal(mdp.replace(reward=reward).reward, reward)
    np.testing.assert_allclose(mdp.replace(reward=-table).reward, -mdp.reward)
    changed = jax.vmap(lambda x: jo.value(mdp.replace(discount=x, initial=start), policy))
    expected = start @ dense_values(transition, mdp.reward, 0.5, policy)
    np.testing.assert_allclose(changed(np.array([0.5, 2])), [expected, np.nan], rtol=1e-5)
    for bad in ({"discount": 2}, {"initial": 6}, {"reward": reward * np.nan}, {"reward": start}):
        with pytest.raises(ValueError, match=next(iter(bad))):
            mdp.replace(**bad)


@pytest.mark.slow
def test_shared_mass_is_paid_by_outcome():
    mdp, table = thin_estimate(), np.arange(32.0).reshape(4, 2, 4)
    expected = (mdp.to_dense() * table).sum(-1)
    np.testing.assert_allclose(mdp.replace(reward=table).reward, expected, rtol=1e-6)
