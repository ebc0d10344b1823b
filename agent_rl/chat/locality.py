"""Reads a chat template's code to prove that new messages change only the end of its text.

Rendering probes could not show that: a template may act otherwise from the hundredth message on, or once
some word was said. A template is local if it has this form, and anything not understood here rules it out:

- A head that reads only the first few messages.
- A silent loop that notes where the last user message is.
- One loop that writes the messages in order and carries nothing from one to the next. A message's text may
  depend on the message, on its two neighbours, on whether it is the first or the last, and on which side of
  the last user message it lies.
- A foot, which may also read the last message.
"""

import dataclasses
import enum
import functools
import re
from collections.abc import Container
from typing import Any, NamedTuple

import jinja2
from jinja2 import nodes

_PARSER = jinja2.Environment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
_GENERATION = re.compile(r"(\{%[-+]?\s*(?:end)?)generation\b")
"""transformers' tag for the text of replies. It writes its block as it is."""
_STATEFUL = ("cycler", "joiner", "lipsum", "namespace", "self", "varargs", "kwargs")
_LAZY = (
    "batch",
    "items",
    "map",
    "reject",
    "rejectattr",
    "reverse",
    "select",
    "selectattr",
    "slice",
    "unique",
)


class _NotLocal(Exception):
    pass


class _Is(enum.Enum):
    """What is known of a value."""

    FIXED = "the same for every message, and for every excerpt of the conversation"
    TRUE = "always true"
    VARYING = "depends on nothing but what a message's text may depend on"
    MESSAGE = "the loop's message"
    ROLE = "its role"
    CONTENT = "its content, which is an escaped text"
    USER = "whether it is a user's, or else always false"
    FIRST = "whether it is the first"
    MESSAGES = "all messages, or all but the first one or two"
    REVERSED = "those, backwards"
    LOOP = "the `loop` of a loop over messages"
    BACKWARD_LOOP = "that of a loop that goes backwards"
    UNUSABLE = "anything else"


class _Place(NamedTuple):
    """A sum of three indexes and a number: of the loop's message, the last one and the last user's."""

    here: int = 0
    last: int = 0
    query: int = 0
    number: int = 0

    def plus(self, other: "_Place", sign: int = 1) -> "_Place":
        return _Place(*(one + sign * two for one, two in zip(self, other, strict=True)))


_HERE, _LAST, _QUERY, _ONE = _Place(here=1), _Place(last=1), _Place(query=1), _Place(number=1)
_PER_MESSAGE = (_Is.VARYING, _Is.MESSAGE, _Is.ROLE, _Is.CONTENT, _Is.USER, _Is.FIRST)


@dataclasses.dataclass(eq=False)
class _Namespace:
    fields: dict[str, Any]
    outlives: bool
    """Whether it was made outside the loops over messages."""


@dataclasses.dataclass(frozen=True)
class _Where:
    """The circumstances of a piece of code."""

    names: dict[str, Any]
    top: dict[str, Any]
    """The names that a macro sees, where `nested`."""
    loop: str = ""
    """`writing` or `silent`, inside a loop over messages."""
    nested: bool = False
    """Inside any loop, macro or captured block."""
    inner: bool = False
    """Inside a loop over something else, which `break` then ends."""
    for_user: bool = False
    not_first: bool = False
    macros: tuple = ()

    def within(self, names: dict[str, Any] | None = None, **changes: Any) -> "_Where":
        top = self.top if self.nested else self.names
        return dataclasses.replace(self, names={**self.names, **(names or {})}, top=top, **changes)


def leading_exchanges(source: str, controls: Container[str], paired: bool) -> int | None:
    """How many of the first exchanges an excerpt must keep, or None unless the template is local.

    `controls` never occur in a user's text. With `paired`, every exchange has an even number of messages.
    """
    reader = _Reader(controls, paired)
    try:
        reader.block(
            _PARSER.parse(_GENERATION.sub(r"\1with", source)).body, _Where({"messages": _Is.MESSAGES}, {})
        )
        _require(reader.cuts <= 2 and not (reader.cuts and reader.relates))
    except (_NotLocal, jinja2.TemplateSyntaxError, RecursionError):
        return None
    return int(reader.cuts > 0)


class _Reader:
    """Goes through every branch of a template, with what is known of each value in place of the value."""

    def __init__(self, controls: Container[str], paired: bool):
        self._controls, self._paired = controls, paired
        self.cuts = 0
        """Slices that drop a first message."""
        self.relates = False
        """Whether an index is used apart from its loop, where a slice could have shifted it."""
        self._written = False
        self._noting: list[nodes.Node] | None = None

    def block(self, body: list[nodes.Node], where: _Where) -> list[Any]:
        """What the statements may write."""
        written = []
        for node in body:
            match node:
                case nodes.Output():
                    written += [self._value(child, where) for child in node.nodes]
                    _plain(*written)
                case nodes.If():
                    written += self._branches([node, *node.elif_], node.else_, where)
                case nodes.For(recursive=False):
                    written += self._loop(node, where)
                case nodes.With(targets=[]):
                    written += self.block(node.body, where.within(nested=True))
                case nodes.Macro() if not where.nested:
                    where.names[node.name] = node
                case nodes.Assign(target=nodes.Name(name=name)):
                    # An iterator would be used up by whichever message reads it first.
                    _require(bool(where.loop) or not _is_lazy(node.node))
                    where.names[name] = self._value(node.node, where)
                case nodes.Assign(target=nodes.NSRef() as target):
                    self._set_field(target, node.node, body, where)
                case nodes.AssignBlock(target=nodes.Name(name=name), filter=None):
                    where.names[name] = _plain(*self.block(node.body, where.within(nested=True)))
                case nodes.Break() | nodes.Continue():
                    if where.loop == "silent":
                        self._note(body, where)
                    _require(where.inner or where.loop == "silent" or isinstance(node, nodes.Continue))
                case _:
                    raise _NotLocal
        return written

    def _branches(self, ifs: list[nodes.If], otherwise: list[nodes.Node], where: _Where) -> list[Any]:
        if not ifs:
            return self.block(otherwise, where)
        test = self._truth(ifs[0].test, where)
        if test is _Is.TRUE:
            return self.block(ifs[0].body, where)
        _require(where.loop != "silent" or test in (_Is.FIXED, _Is.USER))
        one, other = where.within(for_user=where.for_user or test is _Is.USER), where.within()
        written = self.block(ifs[0].body, one) + self._branches(ifs[1:], otherwise, other)
        for name in one.names | other.names:
            where.names[name] = _either(*(side.names.get(name, _Is.FIXED) for side in (one, other)))
        return [_plain(test, *written)]

    def _loop(self, node: nodes.For, where: _Where) -> list[Any]:
        over = self._value(node.iter, where)
        if over not in (_Is.MESSAGES, _Is.REVERSED):
            item = _plain(over)
            _require(where.loop != "silent")
            targets = [node.target, *node.target.find_all(nodes.Name)]
            names = dict.fromkeys(["loop", *(t.name for t in targets if isinstance(t, nodes.Name))], item)
            for _ in range(2):  # The second time with what the first has put in namespaces.
                inside = where.within(names, nested=True, inner=True)
                test = self._truth(node.test, inside) if node.test else item
                written = self.block(node.body, inside)
            return [_plain(test, item, *written, *self.block(node.else_, where.within(nested=True)))]
        if where.nested or node.test or node.else_ or not isinstance(node.target, nodes.Name):
            raise _NotLocal
        writes = node.find(nodes.Output) is not None
        _require(not self._written and not (writes and over is _Is.REVERSED))
        names = {
            node.target.name: _Is.MESSAGE,
            "loop": _Is.LOOP if over is _Is.MESSAGES else _Is.BACKWARD_LOOP,
        }
        for _ in range(2):
            self.block(node.body, where.within(names, nested=True, loop="writing" if writes else "silent"))
        self._written = writes
        return []

    def _set_field(
        self, target: nodes.NSRef, node: nodes.Node, body: list[nodes.Node], where: _Where
    ) -> None:
        space, value = where.names.get(target.name), self._value(node, where)
        if not isinstance(space, _Namespace):
            raise _NotLocal
        before = space.fields.get(target.attr, _Is.FIXED)
        if not (where.loop and space.outlives):
            space.fields[target.attr] = _either(before, _plain(value))
            return
        self._note(body, where)
        if value == _HERE:
            _require(before in (_LAST, _QUERY, _Place(), _Place(number=-1)))
            space.fields[target.attr] = _QUERY
        else:
            _require(isinstance(node, nodes.Const))
            space.fields[target.attr] = _plain(before)

    def _note(self, body: list[nodes.Node], where: _Where) -> None:
        """All that silent loops do must be in one block for users' messages.

        Its flags then change once, so the block runs for each of them, for the first that it meets, or never.
        """
        _require(where.loop == "silent" and where.for_user and (self._noting or body) is body)
        self._noting, self.relates = body, True

    def _truth(self, node: nodes.Node, where: _Where) -> _Is:
        value = self._value(node, where)
        if value is _Is.MESSAGES:
            return _Is.FIXED
        return value if value in (_Is.TRUE, _Is.USER, _Is.FIRST) else _plain(value)

    def _value(self, node: nodes.Node, where: _Where) -> Any:
        value = functools.partial(self._value, where=where)
        match node:
            case nodes.Const(value=int(number)) if not isinstance(number, bool):
                return _Place(number=number)
            case nodes.Neg(node=nodes.Const(value=int(number))):
                return _Place(number=-number)
            case nodes.Name(name=name):
                return where.names.get(name, _Is.UNUSABLE if name in _STATEFUL else _Is.FIXED)
            case nodes.Getattr(attr=name) | nodes.Getitem(arg=nodes.Const(value=str(name))):
                return self._member(value(node.node), name)
            case nodes.Getitem():
                whole = value(node.node)
                return (
                    self._pick(node.arg, where) if whole is _Is.MESSAGES else _plain(whole, value(node.arg))
                )
            case nodes.Add() | nodes.Sub() | nodes.Mod():
                return self._arithmetic(node, value(node.left), value(node.right))
            case nodes.Compare(ops=[operand]):
                return self._compare(value(node.expr), operand, value(operand.expr))
            case nodes.Not():
                return _plain(self._truth(node.node, where))
            case nodes.And():
                sides = {self._truth(node.left, where), value(node.right)} - {_Is.TRUE}
                return _Is.USER if sides - {_Is.FIXED} == {_Is.USER} else _plain(*sides)
            case nodes.Or():
                left = value(node.left)
                guarded = where.within(not_first=True) if left is _Is.FIRST else where
                return _plain(left, self._value(node.right, guarded))
            case nodes.Test(name=name, args=[], kwargs=[]) if name in ("string", "defined"):
                if isinstance(tested := value(node.node), nodes.Macro):
                    return _Is.FIXED
                return _Is.TRUE if tested is _Is.CONTENT else _plain(tested)
            case nodes.Filter(node=nodes.Node() as given, name=name, args=[], kwargs=[], dyn_args=None) if (
                name in ("length", "count", "reverse", "trim") and node.dyn_kwargs is None
            ):
                filtered = value(given)
                if filtered is _Is.MESSAGES and name != "trim":
                    return _Is.REVERSED if name == "reverse" else _LAST.plus(_ONE)
                return filtered if (filtered, name) == (_Is.CONTENT, "trim") else _plain(filtered)
            case nodes.Filter(name="random"):
                raise _NotLocal
            case nodes.Call(dyn_args=None, dyn_kwargs=None):
                return self._call(node, where)
        return _plain(*map(value, node.iter_child_nodes()))

    def _member(self, whole: Any, name: str) -> Any:
        if isinstance(whole, _Namespace):
            return whole.fields.get(name, _Is.FIXED)
        if whole is _Is.MESSAGE:
            return {"role": _Is.ROLE, "content": _Is.CONTENT}.get(name, _Is.VARYING)
        if whole is _Is.BACKWARD_LOOP:
            return {"index0": _LAST.plus(_HERE, -1), "revindex0": _HERE}.get(name, _Is.UNUSABLE)
        if whole is _Is.LOOP:
            known = {
                "index0": _HERE,
                "index": _HERE.plus(_ONE),
                "length": _LAST.plus(_ONE),
                "first": _Is.FIRST,
            }
            return _Is.VARYING if name in ("last", "previtem", "nextitem") else known.get(name, _Is.UNUSABLE)
        return _plain(whole)

    def _pick(self, node: nodes.Node, where: _Where) -> Any:
        """What `messages[node]` is."""
        match node:
            case nodes.Slice(start=nodes.Const(value=1), stop=None, step=None) if not where.nested:
                self.cuts += 1
                return _Is.MESSAGES
            case nodes.Slice(start=None, stop=None, step=nodes.Neg(node=nodes.Const(value=1))):
                return _Is.REVERSED
        index = self._value(node, where)
        if index == _Place():
            return _Is.FIXED
        if index == _Place(number=-1) and self._written:
            return _Is.VARYING
        # Before the first message comes the last one.
        _require(index in (_HERE, _HERE.plus(_ONE)) or (index == _HERE.plus(_ONE, -1) and where.not_first))
        self.relates = True
        return _Is.VARYING

    def _arithmetic(self, node: nodes.Node, left: Any, right: Any) -> Any:
        if not (isinstance(left, _Place) and isinstance(right, _Place)):
            return _plain(left, right)
        if not isinstance(node, nodes.Mod):
            return left.plus(right, 1 if isinstance(node, nodes.Add) else -1)
        parity = left._replace(number=0) == _HERE and right == _Place(number=2)
        return _Is.VARYING if parity and self._paired else _plain(left, right)

    def _compare(self, left: Any, operand: nodes.Operand, right: Any) -> _Is:
        if left is _Is.ROLE and (operand.op, operand.expr) == ("eq", nodes.Const("user")):
            return _Is.USER
        if not (isinstance(left, _Place) and isinstance(right, _Place)):
            return _plain(left, right)
        difference = max(left.plus(right, -1), right.plus(left, -1))
        if difference == _HERE:
            return _Is.FIRST if operand.op == "eq" else _Is.VARYING
        if difference in (_HERE.plus(_LAST, -1), _HERE.plus(_QUERY, -1)):
            self.relates = True
            return _Is.VARYING
        # Whether there are none, or one: every excerpt has more.
        return _Is.FIXED if difference in (_LAST, _LAST.plus(_ONE)) else _plain(difference)

    def _call(self, node: nodes.Call, where: _Where) -> Any:
        given = [self._value(argument, where) for argument in node.args]
        named = {keyword.key: self._value(keyword.value, where) for keyword in node.kwargs}
        match node.node, node.args:
            case nodes.Name(name="namespace"), [] if "namespace" not in where.names:
                return _Namespace(named, outlives=not where.loop)
            case nodes.Getattr(node=text, attr="startswith" | "endswith"), [nodes.Const(value=str(tag))]:
                if self._value(text, where) is _Is.CONTENT and len(tag) > 1 and tag in self._controls:
                    return _Is.FIXED  # It is false for a user's message, and a silent loop acts on no other.
        macro = self._value(node.node, where)
        if not isinstance(macro, nodes.Macro):
            return _plain(macro, *given, *named.values())
        _plain(*given, *named.values())
        _require(all(isinstance(default, nodes.Const) for default in macro.defaults))
        names = [argument.name for argument in macro.args]
        arguments = dict.fromkeys(names, _Is.FIXED) | dict(zip(names, given, strict=False)) | named
        arguments = {name: _plain(a) if isinstance(a, _Place) else a for name, a in arguments.items()}
        if (call := (macro.name, arguments)) in where.macros:
            return _plain(*arguments.values())
        top = where.within().top
        inside = _Where({**top, **arguments}, top, where.loop, True, macros=(*where.macros, call))
        written = self.block(macro.body, inside)
        return _Is.CONTENT if written == [_Is.CONTENT] else _plain(*written)


def _plain(*values: Any) -> _Is:
    """What is known of the result of any operation on `values`. Indexes and the messages allow none."""
    for value in values:
        constant = isinstance(value, _Place) and value == _Place(number=value.number)
        _require(constant or value in (_Is.FIXED, _Is.TRUE, *_PER_MESSAGE))
    return _Is.VARYING if any(value in _PER_MESSAGE for value in values) else _Is.FIXED


def _either(one: Any, other: Any) -> Any:
    """What is known of a value that is one of two."""
    try:
        return one if one == other else _plain(one, other)
    except _NotLocal:
        return _Is.UNUSABLE


def _is_lazy(node: nodes.Node) -> bool:
    return isinstance(node, nodes.Filter) and node.name in _LAZY


def _require(condition: bool) -> None:
    if not condition:
        raise _NotLocal
