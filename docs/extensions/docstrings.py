"""A Griffe extension that lets mkdocstrings read this project's classes and docstrings."""

import ast
import re
import textwrap
import tomllib
from pathlib import Path
from typing import Any

import griffe

SITE = tomllib.loads((Path(__file__).parents[2] / "zensical.toml").read_text("utf-8"))["project"]
FILTERS = SITE["plugins"]["mkdocstrings"]["handlers"]["python"]["options"]["filters"]
HIDDEN = re.compile("|".join(pattern.removeprefix("!") for pattern in FILTERS))


class Conventions(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        """Head a bare example, and give arguments that share an entry one each."""
        if obj.docstring is None:
            return
        text = obj.docstring.value
        if bare := re.search(r"^>>> ", text, re.M):
            before, example = text[: bare.start()], text[bare.start() :]
            text = f"{before}Examples:\n{textwrap.indent(example, '    ')}"
        obj.docstring.value = re.sub(
            r"^    (\w+(?:, \w+)+): (.*(?:\n {8}.*)*)",
            lambda entry: "\n".join(f"    {name}: {entry[2]}" for name in entry[1].split(", ")),
            text,
            flags=re.M,
        )

    def on_class_members(self, *, cls: griffe.Class, **_: Any) -> None:
        if any(decorator.callable_path.endswith(".pytree") for decorator in cls.decorators):
            _make_dataclass(cls)
        if cls.docstring and "TypedDict" in map(str, cls.bases):
            cls.docstring.value = cls.docstring.value.replace("Args:", "Attributes:")
        elif cls.docstring and "Args:" not in cls.docstring.value:
            _list_fields(cls)

    def on_package(self, *, pkg: griffe.Module, **_: Any) -> None:
        """Export the function where it shares its module's name, as `sweep` does."""
        for name in pkg.exports or ():
            if (export := pkg[name]).is_alias and export.is_module and name in export.members:
                pkg.set_member(name, griffe.Alias(name, export.final_target[name]))


def _fields(cls: griffe.Class) -> list[griffe.Attribute]:
    return [member for member in cls.members.values() if isinstance(member, griffe.Attribute)]


def _make_dataclass(cls: griffe.Class) -> None:
    """`pytree` makes a dataclass, and `static` a field of one."""
    module = griffe.Module("dataclasses")
    module.set_member("dataclass", griffe.Function("dataclass"))
    module.set_member("field", griffe.Function("field"))
    dataclass = griffe.ExprName("dataclass", module)
    cls.decorators.append(griffe.Decorator(dataclass, lineno=None, endlineno=None))
    for member in _fields(cls):
        if isinstance(call := member.value, griffe.ExprCall) and str(call.function) == "static":
            member.value = griffe.ExprCall(griffe.ExprName("field", module), call.arguments)


def _list_fields(cls: griffe.Class) -> None:
    """List the fields with their shapes and comments, or the statuses with their remedies."""
    fields = [field for field in _fields(cls) if _is_listed(field)]
    if not fields or cls.module.name == "measures":  # a measure's are its constructor's arguments
        return
    if cls.name == "Status":
        row = "| `{}` | {} | {} |".format
        lines = ["| status | code | meaning or remedy |", "| --- | --- | --- |"]
        lines += [row(field.name, *ast.literal_eval(str(field.value))) for field in fields]
    else:
        lines = ["**Fields:**", "", "```python", *map(_declaration, fields), "```"]
    text, heading, examples = cls.docstring.value.partition("\n\nExamples:")
    cls.docstring.value = "\n".join([text, "", *lines]) + heading + examples
    for field in fields:
        field.docstring = None  # or it would get a section too


def _is_listed(field: griffe.Attribute) -> bool:
    """A property with an example has its own section."""
    is_declared = not field.source.startswith("self.") and "ClassVar" not in field.source
    return is_declared and not HIDDEN.match(field.name) and ">>>" not in field.source


def _declaration(field: griffe.Attribute) -> str:
    if "property" not in field.labels:
        return re.sub(r" = static\(.*?\)", "", field.source)
    comment = f"  # {field.docstring.lines[0]}" if field.docstring else ""
    return f"{field.name}: {field.annotation}".replace("'", '"') + comment
