"""The client for OpenAI-compatible servers, whether one plays episodes or writes skills."""

import asyncio
import concurrent.futures
import dataclasses
import json
import os
import random
import re
import threading
import urllib.parse
from collections.abc import Mapping, Sequence
from typing import Any

from agent_rl.config import EndpointConfig
from agent_rl.cutoffs import NO_CUTOFFS, Cutoffs
from agent_rl.data.logs.chat import to_episode
from agent_rl.episode import Action, Message, Tool
from agent_rl.errors import UsageError, missing_extra
from agent_rl.text import storable

FIRST_WAIT, LONGEST_WAIT = 0.5, 60.0
"""Seconds before a retry. The wait doubles each time, unless the server names one."""
_PASSING = (408, 409, 429)
_OVERFLOW = re.compile(
    r"context.(length|size|window)|max(imum)?.(\w+.)?len|maximum number of tokens|prompt is too long", re.I
)
_SHOWN_CHARS = 300
_PLAIN_SAMPLING = {"top_p": 1.0, "top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0}
"""How a local model samples. For what a request leaves out, vLLM and SGLang take the model's own setting."""
_EXTENSIONS = ("top_k", "min_p", "repetition_penalty")
"""Those that are not in OpenAI's API."""
_UNKNOWN_FIELD = re.compile(
    r"(unknown|unrecognized|unexpected|extra)\W+(\w+\W+)?(param|arg|field|input|key)", re.I
)
_WHOLE = (
    "", "stop", "tool_calls", "tool_call", "function_call", "eos", "eos_token", "stop_sequence",
    "end_turn", "tool_use", "complete",
)  # fmt: skip
"""What servers call the end of a reply that the model finished."""
_CUT = ("length", "max_tokens", "model_length")


class EndpointError(Exception):
    """A request failed for good. The message never holds the key."""


class ContextFull(EndpointError):
    """The server refused a conversation as too long."""


class _Passing(EndpointError):
    """A fault that may pass, with the seconds that the server asks us to wait."""

    def __init__(self, message: str, wait: float = 0.0):
        super().__init__(message)
        self.wait = wait


@dataclasses.dataclass(frozen=True)
class Reply:
    action: Action
    """It may be empty: that is the model's answer, and asking again would flatter it."""
    truncated: bool
    top_logprobs: Sequence[tuple[str, float]] = ()
    """The likeliest first tokens, if they were asked for and the server has them."""


class Endpoint:
    """Requests run on one background thread. Cancelling a future drops its connection. Close it when done."""

    def __init__(self, config: EndpointConfig):
        _check_address(config)
        try:
            import openai
        except ImportError:
            raise missing_extra("An endpoint", "endpoint") from None
        self._config, self._key = config, os.environ.get(config.key_variable, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise UsageError(
                f"The key in {config.key_variable} has characters that no key has. Set it again."
            )
        # The client insists on a key, which local servers ignore. Time-outs and retries are ours, since
        # its own cover neither a reply that trickles nor a malformed one.
        self._client = openai.AsyncOpenAI(
            base_url=config.url, api_key=self._key or "none", timeout=None, max_retries=0
        )
        self._slots = asyncio.Semaphore(config.concurrency)
        self._spellings: dict[str, str | None] = {}
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="endpoint", daemon=True)
        self._thread.start()

    def submit(
        self,
        messages: Sequence[Message],
        *,
        max_tokens: int,
        temperature: float,
        cutoffs: Cutoffs = NO_CUTOFFS,
        seed: int = 0,
        tools: Sequence[Tool] = (),
        stop: Sequence[str] = (),
        top_logprobs: int = 0,
        must_call: bool | str = False,
        template: Mapping[str, Any] | None = None,
    ) -> concurrent.futures.Future[Reply]:
        """Starts a request. Its future gives a `Reply`, or raises `EndpointError`."""
        request = {"messages": [_acceptable(message) for message in messages], "max_tokens": max_tokens}
        request |= {"model": self._config.model, "temperature": temperature, "seed": seed % 2**31}
        request |= {name: list(value) for name, value in (("tools", tools), ("stop", stop)) if value}
        request |= {"logprobs": True, "top_logprobs": top_logprobs} if top_logprobs else {}
        if must_call:
            named = {"type": "function", "function": {"name": must_call}}
            request["tool_choice"] = "required" if must_call is True else named
        variables = dict(template or {})
        if "reasoning_effort" in variables:
            request["reasoning_effort"] = variables.pop("reasoning_effort")
        request |= {"chat_template_kwargs": variables} if variables else {}
        request |= _PLAIN_SAMPLING | cutoffs._asdict() | {"top_k": cutoffs.top_k or -1}
        return asyncio.run_coroutine_threadsafe(self._complete(request), self._loop)

    def check(self) -> None:
        """A wrong address, key or model shows after one request, and not after those of every episode."""
        try:
            self.submit([{"role": "user", "content": "Say OK."}], max_tokens=16, temperature=1.0).result()
        except EndpointError as error:
            raise UsageError(f"The endpoint does not work: {error}.") from None

    def close(self) -> None:
        if not self._loop.is_closed():
            asyncio.run_coroutine_threadsafe(self._shut_down(), self._loop).result()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    async def _shut_down(self) -> None:
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self._client.close()

    async def _complete(self, request: dict[str, Any]) -> Reply:
        tries = 0
        while True:
            tries += 1
            try:
                async with self._slots:
                    return await self._ask(request, self._spellings)
            except _Passing as fault:
                if tries > self._config.retries:
                    raise EndpointError(f"{fault} (try {tries} of {tries})") from None
                backoff = FIRST_WAIT * 2 ** min(tries - 1, 10) * random.uniform(0.75, 1.25)
                await asyncio.sleep(min(fault.wait or backoff, LONGEST_WAIT))

    async def _ask(self, request: dict[str, Any], spellings: Mapping[str, str | None]) -> Reply:
        """Spellings that lead to a reply are kept for all later requests."""
        import openai

        config = self._config
        sent = {new: value for key, value in request.items() if (new := spellings.get(key, key))}
        # Without a cutoff that was asked for, the results would be those of other settings.
        sent |= {key: request[key] for key, plain in _PLAIN_SAMPLING.items() if request[key] != plain}
        extra = {key: value for key, value in sent.items() if key in (*_EXTENSIONS, "chat_template_kwargs")}
        known = {key: value for key, value in sent.items() if key not in extra}
        try:
            async with asyncio.timeout(config.timeout):
                response = await self._client.chat.completions.with_raw_response.create(
                    **known, extra_body=extra
                )
        except TimeoutError:
            raise _Passing(
                f"{config.url} gave no reply within endpoint.timeout={config.timeout:g} s"
            ) from None
        except openai.APIConnectionError as error:
            cause = self._shown(str(error.__cause__ or "") or error.message)
            raise _Passing(f"cannot reach {config.url}: {cause}") from None
        except openai.APIStatusError as error:
            if error.status_code in (400, 422) and (more := _respelled(sent, error.response.text)):
                return await self._ask(request, {**spellings, **more})
            raise self._refusal(error.response) from None
        self._spellings.update(spellings)
        try:
            choice = json.loads(storable(json.dumps(json.loads(response.text), ensure_ascii=False)))[
                "choices"
            ][0]
            reason = str(choice.get("finish_reason") or "").lower()
            if reason not in (*_WHOLE, *_CUT):  # The server broke the reply off, so it is not the model's.
                fault = EndpointError if "filter" in reason else _Passing
                raise fault(f"{config.url} ended its reply with finish_reason {self._shown(reason)!r}")
            return _reply(choice, reason in _CUT)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise _Passing(f"{config.url} gave no chat completion: {self._shown(response.text)!r}") from None

    def _refusal(self, response: Any) -> EndpointError:
        status, config = response.status_code, self._config
        message = f"{config.url} answered {status}: {self._shown(response.text)}"
        if status in _PASSING or status >= 500:
            wait = response.headers.get("retry-after", "")
            return _Passing(message, float(wait) if re.fullmatch(r"\d+(\.\d+)?", wait) else 0.0)
        if status in (401, 403):
            return EndpointError(f"{message}. Put a valid key in the variable {config.key_variable}")
        if status == 404:
            return EndpointError(f"{message}. Check endpoint.model, and that endpoint.url ends as in /v1")
        return (
            ContextFull(message)
            if status == 413 or _OVERFLOW.search(response.text)
            else EndpointError(message)
        )

    def _shown(self, text: str) -> str:
        """Some servers echo the key, and errors are stored with episodes."""
        text = text.replace(self._key, "[key]") if self._key else text
        return "".join(filter(str.isprintable, " ".join(text.split())[:_SHOWN_CHARS]))


def _respelled(sent: Mapping[str, Any], complaint: str) -> dict[str, str | None]:
    """Another name, or None, for each parameter that the complaint is about and that servers differ on."""
    if _OVERFLOW.search(complaint):
        return {}
    if "max_tokens" in sent and "max_completion_tokens" in complaint:
        return {"max_tokens": "max_completion_tokens"}
    spare = [name for name in sent if name == "seed" or (name, sent[name]) in _PLAIN_SAMPLING.items()]
    named = [name for name in spare if re.search(rf"\b{name}\b", complaint)]
    if not named and _UNKNOWN_FIELD.search(complaint):
        named = [name for name in _EXTENSIONS if name in spare]
    return dict.fromkeys(named)


def _check_address(config: EndpointConfig) -> None:
    if not config.url or not config.model:
        raise UsageError("Name the server and its model in endpoint.url and endpoint.model.")
    try:
        url = urllib.parse.urlsplit(config.url)
        valid = (
            url.scheme in ("http", "https") and url.hostname and url.port != 0 and config.url.isprintable()
        )
    except ValueError:
        valid = False
    if not valid:
        raise UsageError("endpoint.url must be an address such as http://127.0.0.1:8000/v1.")
    if url.username or url.password or url.query:
        raise UsageError(
            "endpoint.url is stored with the run, so it may hold no password and no query. Put the key in "
            f"the variable {config.key_variable}."
        )
    if not config.key_variable.isidentifier():
        raise UsageError("endpoint.key_variable is the name of an environment variable, not the key itself.")


def _acceptable(message: Message) -> Message:
    """Servers refuse a history with a malformed call. Its result already says what was wrong."""
    if not message.get("tool_calls"):
        return dict(message)
    calls = [
        {**logged, "function": {"name": call.name or "malformed", "arguments": "{}"}}
        if call.error
        else logged
        for logged, call in zip(message["tool_calls"], Action.from_message(message).calls, strict=True)
    ]
    return {**message, "tool_calls": calls}


def _reply(choice: dict[str, Any], truncated: bool) -> Reply:
    reasoning = choice["message"].get("reasoning_content") or choice["message"].get("reasoning")
    message = {**choice["message"], "reasoning_content": reasoning, "role": "assistant"}
    (message,) = to_episode([message], "").messages  # It knows the forms that content and calls take.
    tokens = (choice.get("logprobs") or {}).get("content") or [{}]
    top = tuple(
        (str(one["token"]), min(0.0, float(one["logprob"]))) for one in tokens[0].get("top_logprobs") or ()
    )
    return Reply(Action.from_message(message), truncated, top)
