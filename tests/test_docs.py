import json
import re
from pathlib import Path

import pytest
from pydantic import BaseModel

from cfr_ray import Agent, Settings
from tests import tiny

ROOT = Path(__file__).parents[1]
EXAMPLES = re.findall(r"```(json|csv)\n(.*?)```", (ROOT / "docs/data.md").read_text(), re.DOTALL)


def settings_rows(section=Settings, prefix=""):
    for name, field in section.model_fields.items():
        if isinstance(field.default, BaseModel):
            yield from settings_rows(type(field.default), f"{name}.")
        else:
            choices = re.findall(r"'([\w+-]+)'", str(field.annotation))
            known = f" ({', '.join(choices)})" if "Literal" in str(field.annotation) else ""
            default = json.dumps(field.default).strip('"')
            yield f"| `{prefix}{name}`{known} | {default} | {field.description} |"


def test_the_settings_page_lists_every_setting_as_the_code_describes_it():
    page = (ROOT / "docs/settings.md").read_text()
    assert page.partition("## Every setting")[2].splitlines()[4:] == list(settings_rows())


@pytest.mark.parametrize(("kind", "example"), EXAMPLES)
def test_each_example_of_a_format_is_read(kind, example, tmp_path):
    for name in ("images/7.jpg", "7.jpg", "a.jpg", "b.jpg"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(tiny.png())
    (tmp_path / f"train.{kind}").write_text(example)
    check = Agent(home=tmp_path / "home").check(tmp_path, samples=True)
    assert check.problems == []
    assert [sample.answer for sample in check.samples] in (["lung"], ["yes"], ["freeze_account"])
