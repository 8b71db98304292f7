"""Writes docs/api.md from the docstrings."""

import functools
import inspect
import re
import textwrap
import typing
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import jaxoff as jo

PAGE = Path(__file__).with_name("api.md")
_HEAD = """# API reference

`make docs` writes this page from the docstrings. After `import jaxoff as jo`, the top-level names
are here in full, and the others in brief: `help` on any name gives its formula, source and example.
Shapes use S for the number of states and A for the number of actions."""
_SECTION = re.compile(r"(Args|Attributes|Returns|Raises):\n")


def public(module: ModuleType) -> dict[str, Any]:
    """Return a module's public names."""
    return {name: getattr(module, name) for name in sorted(module.__all__)}


def namespaces() -> dict[str, ModuleType]:
    """Return the public modules under `jo`."""
    return {f"jo.{name}": x for name, x in public(jo).items() if inspect.ismodule(x)}


def is_constant(x: Any) -> bool:
    """Tell whether it is a value or a type alias, which cannot have a docstring of its own."""
    return not (inspect.isroutine(x) or inspect.isclass(x) or inspect.ismodule(x))


def docstring(x: Any) -> str:
    """Return its own docstring without examples. What a dataclass makes up does not count."""
    text = inspect.cleandoc(x.__doc__ or "")
    if inspect.isclass(x) and text.startswith(x.__name__ + "("):
        return ""
    return "\n\n".join(part for part in text.split("\n\n") if not part.startswith(">>>"))


def members(cls: type) -> dict[str, Any]:
    """Return the public methods and properties that jaxoff gave a class."""
    kinds = property | functools.cached_property | classmethod | staticmethod
    return {
        name: getattr(cls, name)
        for base in reversed(cls.__mro__)
        if base.__module__.startswith("jaxoff")
        for name, x in vars(base).items()
        if not name.startswith("_") and (isinstance(x, kinds) or inspect.isfunction(x))
    }


def page() -> str:
    """Return the text of the reference."""
    top = {f"jo.{name}": x for name, x in public(jo).items()}
    functions = {name: x for name, x in top.items() if inspect.isroutine(x)}
    classes = {name: x for name, x in top.items() if inspect.isclass(x)}
    groups = {"Functions": functions, "Classes": classes, "Namespaces": namespaces()}
    parts = [_HEAD, "\n".join(f"- {title}: {_links(names)}" for title, names in groups.items())]
    for title in ("Functions", "Classes"):
        parts.append(f"## {title}")
        for name, x in groups[title].items():
            parts += _entry(name, x)
    parts.append("## Namespaces")
    for name, module in namespaces().items():
        lines = (_line(*pair) for pair in public(module).items())
        parts += [f"### {name}", _summary(module), "\n".join(lines)]
    return "\n\n".join(filter(None, parts)) + "\n"


def _links(names: dict[str, Any]) -> str:
    return ", ".join(f"[{x.removeprefix('jo.')}](#{x.lower().replace('.', '')})" for x in names)


def _entry(name: str, x: Any) -> Iterator[str]:
    yield f"### {name}"
    if not inspect.isclass(x):
        call = textwrap.fill(name + _signature(x), 100, subsequent_indent="    ")
        yield textwrap.indent(call, "    ")
    yield from map(_markdown, docstring(x).split("\n\n"))
    if inspect.isclass(x):
        builders = {k: member for k, member in members(x).items() if inspect.ismethod(member)}
        if lines := [_line(k, member) for k, member in members(x).items() if k not in builders]:
            yield "Methods and properties:\n\n" + "\n".join(lines)
        for k, builder in builders.items():
            yield from _entry(f"{name}.{k}", builder)


def _line(name: str, x: Any) -> str:
    if inspect.isroutine(x) and not isinstance(x, functools.cached_property):
        name += _signature(x)
    if is_constant(x) and not isinstance(x, property | functools.cached_property):
        return f"- `{name}`: " + ("A type alias." if typing.get_origin(x) else f"`{x!r}`")
    line = f"- `{name}`" + (f": {_summary(x)}" if docstring(x) else "")
    if inspect.isclass(x):
        parts = [k for k in [*inspect.get_annotations(x), *members(x)] if not k.startswith("_")]
        line += f" It has {', '.join(f'`{k}`' for k in parts)}." * bool(parts)
    return line


def _summary(x: Any) -> str:
    return " ".join(docstring(x).split("\n\n")[0].split())


def _signature(function: Any) -> str:
    parameters = [
        x.replace(annotation=x.empty)
        for x in inspect.signature(function).parameters.values()
        if x.name != "self"
    ]
    return re.sub(r"<function (\w+) at \w+>", r"\1", str(inspect.Signature(parameters)))


def _markdown(paragraph: str) -> str:
    """Turn a section such as `Args:` into a list, and leave other paragraphs as they are."""
    if not (section := _SECTION.match(paragraph)):
        return paragraph
    items = re.split(r"\n(?=\S)", textwrap.dedent(paragraph[section.end() :]))
    return "\n".join("- " + re.sub(r"^([\w*, ]+):", r"`\1`:", " ".join(x.split())) for x in items)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
