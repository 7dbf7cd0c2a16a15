import pytest

from cfr_ray import InputError, Settings
from cfr_ray.compare.baselines.table import chosen_methods

LORA, LEAR = Settings(), Settings(method="lear", router={"reject_rate": 0})


def test_all_has_every_method_of_the_papers_tables_and_the_default_has_none():
    twice = ["o-lora", "moelora", "cl-moe", "hide", "sefe", "disco"]
    cf_router = {*twice, *(f"{name}+replay" for name in twice), "mr-lora"}
    lear = {"der++", "cls-er", "ranpac", "moe-adapters", "l2p", "dualprompt", "coda-prompt", "dap"}
    assert set(chosen_methods("all", LORA)) & (cf_router | lear) == cf_router
    assert set(chosen_methods(["all"], LEAR)) & (cf_router | lear) == lear
    usual = "cfr-ray ridge oracle cosine prompted sequential replay joint base"
    assert chosen_methods(None, LORA) == usual.split()
    assert chosen_methods(None, LEAR) == ["cfr-ray", "oracle", "sequential", "replay", "joint"]


def test_names_keep_their_order_and_count_once():
    assert chosen_methods("HiDe+replay, base,hide+replay,", LORA) == ["hide+replay", "base"]


@pytest.mark.parametrize(
    ("asked", "settings", "message"),
    [
        ("olora", LORA, "no method is named 'olora'. Did you mean o-lora[?] Choose from: cfr-ray"),
        ("mr-lora+replay", LORA, "Did you mean"),
        ("der++", LORA, "der[+][+] is for LEAR agents, and this agent's method is cf-router"),
        ("hide", LEAR, "hide is for agents that generate text"),
        ("sefe", Settings(expert={"scope": "answer"}), "sefe needs expert.scope=all"),
        (" ,", LORA, "names no method"),
    ],
)
def test_a_method_that_cannot_run_is_refused(asked, settings, message):
    with pytest.raises(InputError, match=message):
        chosen_methods(asked, settings)
