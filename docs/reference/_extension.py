"""Makes the reference show the library as its users see it."""

import re

import griffe


class PublicView(griffe.Extension):
    def on_package(self, *, pkg: griffe.Module, **_: object) -> None:
        self._visit(pkg)

    def _visit(self, obj: griffe.Object) -> None:
        if isinstance(obj, griffe.Class):
            _add_constructor(obj)
            _inherit_docstrings(obj)
        _unlink_types(obj)
        for member in obj.members.values():
            if not member.is_alias:
                self._visit(member)


def _add_constructor(cls: griffe.Class) -> None:
    """Equinox makes a module's constructor from its fields, which griffe cannot see."""
    if "__init__" in cls.all_members or cls.name.startswith("Abstract"):
        return
    kind = griffe.ParameterKind.positional_or_keyword
    fields = [
        griffe.Parameter(field.name, annotation=field.annotation, kind=kind, default=field.value)
        for field in cls.attributes.values()
        if "property" not in field.labels
    ]
    parameters = griffe.Parameters(griffe.Parameter("self", kind=kind), *fields)
    cls.set_member("__init__", griffe.Function("__init__", parameters=parameters))


def _inherit_docstrings(cls: griffe.Class) -> None:
    """An override gets the docstring of its base. A method is listed even with none."""
    for name, member in cls.members.items():
        if member.docstring or name == "__init__":
            continue
        text = next(filter(None, (_described(base, name) for base in cls.mro())), "")
        if text or member.is_function:
            member.docstring = griffe.Docstring(text, parent=member)


def _described(cls: griffe.Class, name: str) -> str:
    """What `cls` says of a member: in that member's docstring, or under `Attributes:`."""
    if name in cls.members and cls.members[name].docstring:
        return cls.members[name].docstring.value
    attributes = cls.docstring.value.partition("Attributes:")[2] if cls.docstring else ""
    found = re.search(rf"^    {name}: (.*(?:\n {{8}}.*)*)", attributes, re.MULTILINE)
    return " ".join(found[1].split()) if found else ""


def _unlink_types(obj: griffe.Object) -> None:
    """Types as plain text, since their links would name private modules."""
    if isinstance(obj, griffe.Function):
        obj.returns = obj.returns and str(obj.returns)
        for parameter in obj.parameters:
            parameter.annotation = parameter.annotation and str(parameter.annotation)
            parameter.default = parameter.default and str(parameter.default)
    elif isinstance(obj, griffe.Attribute):
        obj.annotation, obj.value = obj.annotation and str(obj.annotation), None
