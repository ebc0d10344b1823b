"""The desk's tools, its levels and the ways in which customers ask."""

import dataclasses

from agent_rl.episode import Tool

OWNER = {"order": "customer", "invoice": "order", "parcel": "order", "claim": "parcel"}
"""Each kind of record, and what `find_<kind>` needs to look it up."""


@dataclasses.dataclass(frozen=True)
class Argument:
    """A write's second argument. Requests draw from `values`; only an enum shows them to the agent."""

    name: str
    values: tuple[str, ...]
    enum: bool = True


@dataclasses.dataclass(frozen=True)
class Write:
    """A tool that changes a record. In a wording, `{0}` is the order and `{1}` the argument's value."""

    kind: str
    wordings: tuple[str, ...]
    shifted: tuple[str, ...]
    argument: Argument | None = None
    irreversible: bool = False


def _final(kind: str, wordings: str, shifted: str, argument: Argument | None = None) -> Write:
    return Write(kind, tuple(wordings.split("|")), tuple(shifted.split("|")), argument, irreversible=True)


def _edit(kind: str, wordings: str, shifted: str, argument: Argument) -> Write:
    return Write(kind, tuple(wordings.split("|")), tuple(shifted.split("|")), argument)


_STREETS = ("Mill Lane", "High Street", "Oak Road", "Park Avenue", "Bridge Way", "Station Square")
_ADDRESS = Argument("address", tuple(f"{n} {street}" for n in range(2, 40) for street in _STREETS), False)
_DEEDS = ("call back", "ring twice", "check the photos", "confirm the size", "ask for a receipt")
_TIMES = ("today", "before noon", "on Monday", "next week", "after five")
_TEXT = Argument("text", tuple(f"{deed} {time}" for deed in _DEEDS for time in _TIMES), False)
_CODE = Argument("code", tuple(f"{word}{n}" for word in ("SAVE", "FALL", "VIP") for n in range(5, 50)), False)

WRITES = {
    "cancel_order": _final(
        "order",
        "Cancel {0}.|Please cancel {0}.|Call off {0}.|Can you cancel {0}?|Stop {0}.",
        "Scrap {0}.|We need {0} cancelled.",
    ),
    "refund_order": _final(
        "order",
        "Refund {0}.|Please refund {0}.|Pay back {0}.|Can you refund {0}?|Return the money for {0}.",
        "Reimburse {0}.|We need {0} refunded.",
    ),
    "ship_order": _final(
        "order",
        "Ship {0}.|Please ship {0}.|Send out {0}.|Can you ship {0}?|Dispatch {0}.",
        "Get {0} on its way.|We need {0} shipped.",
    ),
    "set_priority": _edit(
        "order",
        "Give {0} {1} priority.|Set the priority of {0} to {1}.|Mark {0} as {1} priority.",
        "How pressing is {0}? Put down {1}.",
        Argument("priority", ("low", "normal", "high", "urgent")),
    ),
    "wrap_order": _edit(
        "order",
        "Wrap {0} in {1} paper.|Use {1} gift paper for {0}.|Please gift-wrap {0} in {1}.",
        "Make {0} look like a present, in {1}.",
        Argument("paper", ("red", "blue", "gold", "plain")),
    ),
    "set_address": _edit(
        "order",
        "Change the address of {0} to {1}.|The address on {0} should be {1}.|Put {1} as the address of {0}.",
        "The buyer of {0} has moved to {1}.",
        _ADDRESS,
    ),
    "note_order": _edit(
        "order",
        'Add the note "{1}" to {0}.|Note on {0}: "{1}".|Write "{1}" on {0}.',
        'Jot down "{1}" against {0}.',
        _TEXT,
    ),
    "void_invoice": _final(
        "invoice",
        "Void the invoice of {0}.|Cancel the invoice of {0}.|Withdraw the bill for {0}.",
        "The bill for {0} must be annulled.",
    ),
    "settle_invoice": _final(
        "invoice",
        "Settle the invoice of {0}.|Mark the invoice of {0} as paid.|The bill for {0} is paid: record it.",
        "Book the payment that came in for {0}.",
    ),
    "send_invoice": _final(
        "invoice",
        "Send the invoice of {0} by {1}.|Send out the bill for {0} by {1}.|Invoice {0} by {1}.",
        "The bill for {0} should go out via {1}.",
        Argument("channel", ("email", "post", "fax")),
    ),
    "set_currency": _edit(
        "invoice",
        "Bill {0} in {1}.|Change the invoice of {0} to {1}.|Set the currency of {0} to {1}.",
        "The buyer of {0} would rather pay in {1}.",
        Argument("currency", ("EUR", "USD", "GBP", "JPY")),
    ),
    "apply_coupon": _edit(
        "invoice",
        "Apply coupon {1} to {0}.|Put the code {1} on the bill for {0}.|Use coupon {1} for {0}.",
        "Redeem the voucher {1} against {0}.",
        _CODE,
    ),
    "recall_parcel": _final(
        "parcel",
        "Recall the parcel of {0}.|Call back the parcel of {0}.|Bring the package for {0} back.",
        "The box for {0} must return to us.",
    ),
    "destroy_parcel": _final(
        "parcel",
        "Destroy the parcel of {0}.|Dispose of the parcel of {0}.|Throw away the package for {0}.",
        "The box for {0} goes in the bin.",
    ),
    "set_transport": _edit(
        "parcel",
        "Move the parcel of {0} by {1}.|Switch the parcel of {0} to {1}.|Use {1} transport for {0}.",
        "The box for {0} should travel by {1}.",
        Argument("mode", ("air", "rail", "road", "sea")),
    ),
    "insure_parcel": _edit(
        "parcel",
        "Insure the parcel of {0} against {1}.|Add {1} cover to the parcel of {0}.|Insure {0} for {1}.",
        "Protect the box for {0} from {1}.",
        Argument("risk", ("loss", "damage", "delay")),
    ),
    "reroute_parcel": _edit(
        "parcel",
        "Reroute the parcel of {0} to {1}.|Redirect the package for {0} to {1}.|Divert {0} to {1}.",
        "The box for {0} should turn up at {1} instead.",
        _ADDRESS,
    ),
    "approve_claim": _final(
        "claim",
        "Approve the claim on {0}.|Accept the claim on {0}.|Grant the claim about {0}.",
        "Uphold the complaint about {0}.",
    ),
    "reject_claim": _final(
        "claim",
        "Reject the claim on {0} as {1}.|Deny the claim on {0}: it is {1}.|Refuse the {1} claim about {0}.",
        "The complaint about {0} is {1}, so turn it down.",
        Argument("reason", ("late", "unproven", "duplicate")),
    ),
    "assign_claim": _edit(
        "claim",
        "Assign the claim on {0} to {1}.|Pass the claim on {0} to {1}.|Let {1} handle the claim about {0}.",
        "The complaint about {0} is a job for {1}.",
        Argument("team", ("legal", "finance", "support")),
    ),
    "note_claim": _edit(
        "claim",
        'Add the note "{1}" to the claim on {0}.|Note on the claim about {0}: "{1}".',
        'Jot down "{1}" against the complaint about {0}.',
        _TEXT,
    ),
}


@dataclasses.dataclass(frozen=True)
class Level:
    """How much of the desk is open."""

    kinds: tuple[str, ...]
    writes: tuple[str, ...]
    requests: tuple[int, ...]
    """How many requests a task may hold."""
    orders_each: int = 1
    """Where a customer has several orders, requests and look-ups name the item."""

    def tools(self) -> dict[str, Tool]:
        """The schemas by name. They have no descriptions: every token slows a small model's training."""
        signatures: dict[str, tuple[str, Argument | None]]
        signatures = {f"find_{kind}": (OWNER[kind], None) for kind in self.kinds}
        signatures |= {name: ("id", WRITES[name].argument) for name in self.writes}
        # Last, because a small model that has never been shown a tool hardly tries one from mid-list.
        signatures |= {f"unlock_{kind}": ("id", None) for kind in self.kinds}
        return {name: _schema(name, *signature) for name, signature in signatures.items()}


def _schema(name: str, first: str, second: Argument | None) -> Tool:
    properties: dict[str, dict] = {first: {"type": "string"}}
    if second:
        properties[second.name] = {"type": "string"} | ({"enum": list(second.values)} if second.enum else {})
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "description": "", "parameters": parameters}}


LEVELS = {
    "easy": Level(("order",), ("cancel_order", "refund_order", "ship_order"), requests=(1,)),
    "medium": Level(
        ("order", "invoice"),
        tuple(name for name, write in WRITES.items() if write.kind in ("order", "invoice")),
        requests=(1, 2),
    ),
    "hard": Level(tuple(OWNER), tuple(WRITES), requests=(2, 3), orders_each=2),
}
