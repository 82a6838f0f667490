"""Which text of an example the model sees, and which of that it is trained on.

Each answer is trained on after the prompt that it would get at inference. Many templates write the last answer
differently from earlier ones, as Qwen3's does. An answer that the whole conversation does not show in that way gets a
sequence of its own.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from llmgw.trainer.examples import Example
from llmgw.trainer.messages import Message
from llmgw.trainer.rows import Bad

Parts = list[str]  # of one sequence, by turns: text that is only seen, and text that is trained on
Template = Callable[..., Any]  # as a tokenizer's `apply_chat_template`
MARKS = "\N{MATHEMATICAL LEFT WHITE SQUARE BRACKET}", "\N{MATHEMATICAL RIGHT WHITE SQUARE BRACKET}"
_OTHER_ANSWER = {"role": "assistant", "content": "\N{SNOWMAN}"}


def sequences(example: Example, template: Template, begin: str = "", end: str = "") -> list[Parts]:
    """Raises Bad if the template refuses the example, or drops a part of it. `begin` and `end` are for plain text."""
    if "text" in example:
        return [[begin, example["text"] + end]]
    messages, tools = list(map(_for_templates, example["messages"])), example.get("tools")

    def render(some: list[Message], prompting: bool = False) -> str:
        options = {**example.get("chat_template_kwargs", {}), "tokenize": False, "add_generation_prompt": prompting}
        try:
            with suppress(TypeError):
                return str(template(some, **{**options, "tools": tools}))
            return str(template(list(map(_arguments_as_text, some)), **{**options, "tools": tools}))
        except Exception as error:  # a template may raise any exception
            raise Bad(f"the model's chat template refuses it: {error}") from None

    found: list[tuple[str, list[int]]] = []  # each text, with the edges of its answers
    for at, message in reversed(list(enumerate(example["messages"]))):
        if message["role"] != "assistant" or message.get("weight") == 0:
            continue
        prompt, answer = _turn(messages[: at + 1], render)
        if message["content"] and answer.endswith(message["content"]):
            answer += _stop_token(messages[: at + 1], render)
        _require_shown(example, at, prompt, answer)
        if found and found[-1][0].startswith(prompt + answer) and len(prompt + answer) <= found[-1][1][0]:
            found[-1][1][:0] = len(prompt), len(prompt + answer)
        else:
            found.append((prompt + answer, [len(prompt), len(prompt + answer)]))
    return [[text[a:b] for a, b in zip([0, *edges], edges, strict=False)] for text, edges in reversed(found)]


def _for_templates(message: Message) -> Message:
    """Families differ in what they call the reasoning."""
    plain = {key: value for key, value in message.items() if key != "weight"}
    thoughts = plain.get("reasoning_content")
    return {**plain, "thinking": thoughts, "reasoning": thoughts} if thoughts else plain


def _arguments_as_text(message: Message) -> Message:
    """Most templates want a call's arguments as an object, and DeepSeek's as text."""
    calls = [
        {**call, "function": {**call["function"], "arguments": json.dumps(call["function"]["arguments"])}}
        for call in message.get("tool_calls", ())
    ]
    return {**message, "tool_calls": calls} if calls else message


def _shared(one: str, other: str) -> int:
    return len(os.path.commonprefix([one, other]))  # noqa: RUF071 - these are no paths


def _turn(messages: list[Message], render: Callable[..., str]) -> tuple[str, str]:
    """The prompt for the last message, and what the model is to write after it."""
    before = messages[:-1]
    prompt, answered = render(before, prompting=True), render(messages)
    if answered.startswith(prompt):
        return prompt, answered[len(prompt) :]
    shared, own_from = _shared(prompt, answered), _shared(answered, render([*before, _OTHER_ANSWER]))
    if shared >= _shared(prompt, render([*before[:-1], {**before[-1], "content": before[-1]["content"] + "."}], True)):
        # The prompt opens something that the template leaves out of an answer, as DeepSeek-R1's opens a think block.
        edge = len(answered[: min(shared, own_from)].removesuffix("<"))  # "<think>" and "</think>" begin alike
        return answered[:edge], answered[edge:]
    # The template writes earlier messages differently once they are answered, as Mistral's moves the system prompt.
    tail = answered.rfind(prompt[-6:], 0, own_from)
    return prompt, answered[tail + 6 if tail >= 0 else own_from :]


def _stop_token(messages: list[Message], render: Callable[..., str]) -> str:
    """For a template with no end to an answer, as GLM's: the model stops by opening the user's turn."""
    asked = render([*messages, {**_OTHER_ANSWER, "role": "user"}])
    found = re.search(rf"(<[^<>]+>)\s*{_OTHER_ANSWER['content']}", asked)
    return found[1] if found else ""


def _require_shown(example: Example, at: int, prompt: str, answer: str) -> None:
    for what, field, said, text in _parts(example, at, prompt, answer):
        words = re.findall(r"[^\W_]+", said)
        if not all(word in text or json.dumps(word)[1:-1] in text for word in (*words[:10], *words[-10:])):
            without = f", or list {field} in the job's ignore_fields" if field else ""
            raise Bad(f"the model's chat template leaves out {what}", f"train a base whose template has that{without}")


def _parts(example: Example, at: int, prompt: str, answer: str) -> Iterator[tuple[str, str, str, str]]:
    """What each part is, its field, its text, and the text that must show it."""
    message = example["messages"][at]
    calls = [call["function"] for call in message.get("tool_calls", ())]
    for call in calls:
        yield "tool calls", "", call["name"], answer
    for tool in example.get("tools", ()):
        yield "the tools", "tools", tool["function"]["name"], prompt
    yield "reasoning", "reasoning_content", message.get("reasoning_content", ""), prompt[-20:] + answer
    yield (
        "the text beside a tool call" if calls else "a part of the answer",
        "",
        message["content"],
        prompt[-20:] + answer,
    )
    for earlier in example["messages"][:at]:
        if earlier["role"] != "assistant":
            yield f"a {earlier['role']} message", "", earlier["content"], prompt


def marked(found: list[Parts]) -> str:
    """For people, with what is trained on in brackets."""
    texts = ("".join(part.join(MARKS) if at % 2 else part for at, part in enumerate(parts)) for parts in found)
    return "\n\n".join(texts)
