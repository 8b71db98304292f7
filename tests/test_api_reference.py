import dataclasses
import inspect

import jaxoff as jo
from docs import write_api as api


def test_the_reference_is_current():
    current = api.PAGE.read_text(encoding="utf-8") == api.page()
    assert current, "docs/api.md is out of date: run make docs"


def test_every_public_name_has_a_docstring():
    names = {
        f"{prefix}.{name}": x
        for prefix, module in ({"jo": jo} | api.namespaces()).items()
        for name, x in api.public(module).items()
        if not api.is_constant(x)
    }
    for name, x in list(names.items()):
        members = api.members(x) if inspect.isclass(x) else {}
        names |= {f"{name}.{k}": member for k, member in members.items() if callable(member)}
    assert {"jo.study", "jo.MDP.from_dense", "jo.methods.optimal"} <= set(names)
    assert [name for name, x in names.items() if not api.docstring(x)] == []


def test_the_text_that_a_dataclass_makes_up_is_no_docstring():
    assert api.docstring(dataclasses.make_dataclass("Bare", ["x"])) == ""
