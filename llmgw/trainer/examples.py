"""Rows of training data as examples. A field that could change an example's meaning is used, refused or named.

An example has `messages`, and perhaps `tools` and `chat_template_kwargs`; or it has only `text`. An answer with
`"weight": 0` is context, and gets no loss.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from llmgw.trainer.messages import REASONING, Message, counts, parsed, plain, read_messages, read_tools, text
from llmgw.trainer.rows import Bad, Rows, fields

Example = dict[str, Any]
EXPECTED = 'an example has a question and an answer, or "messages"; name other fields with `columns` in the job'
FIRST_PAIRS = (("q", "a"), ("question", "answer"), ("prompt", "completion"))  # these win over other names beside them
_MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from)["']\s*:""")
_MEDIA = ("image", "images", "audio", "audios", "video", "videos")
_NAMES = {
    "question": ("q", "question", "prompt", "instruction", "query", "problem"),
    "answer": ("a", "answer", "completion", "response", "output", "solution"),
    "messages": ("messages", "conversations", "conversation"),
    "system": ("system", "system_prompt"),
    "context": ("context",),
    "tools": ("tools", "functions"),
    "reasoning": REASONING,
}


class Reader:
    def __init__(self, columns: Mapping[str, str], ignore_fields: Iterable[str]) -> None:
        self._columns = {role: name.strip().lower() for role, name in columns.items()}
        self._ignored = {name.strip().lower() for name in ignore_fields}
        self._ignored |= set(REASONING if REASONING[0] in self._ignored else ())
        self._unmet = set(self._columns.values())  # by any example so far
        self.unused: Counter[str] = Counter()  # by the name of the field, in how many rows
        self.left_out: Counter[str] = Counter()  # by what they are, such as "rows with a weight of 0"

    def is_header(self, names: set[str]) -> bool:
        if self._columns:
            return names.issuperset(self._columns.values())
        has = {role for role, known in _NAMES.items() if names.intersection(known)}
        asks = "question" in has or "input" in names
        return "messages" in has or names >= {"chosen", "rejected"} or names == {"text"} or (asks and "answer" in has)

    def examples(self, rows: Rows) -> Iterator[tuple[int, Example | Bad]]:
        for line, row in rows:
            try:
                if example := self._example(row):
                    yield line, example
            except Bad as bad:
                yield line, bad
            except RecursionError:
                yield line, Bad("it is nested too deeply")

    def notes(self) -> list[str]:
        unused = ", ".join(f'"{name[:60]}"' for name in sorted(self.unused)[:20])
        notes = [f"these fields are ignored: {unused}"] if unused else []
        notes += [f'no example has "{name}", which `columns` names' for name in sorted(self._unmet)]
        return notes + [f"{what} are left out: {number}" for what, number in self.left_out.items()]

    def _note(self, name: str) -> None:
        self.unused[name] += 1

    def _example(self, row: Any) -> Example | None:
        if isinstance(row, Bad):
            raise row
        if not isinstance(row, dict):
            raise Bad("an example is one JSON object", EXPECTED)
        given = {name: value for name, value in fields(row).items() if name not in self._ignored}
        if not self._is_wanted(given):
            return None
        example = self._take(given)
        for name in (name for name, value in given.items() if name and value not in (None, "", [], {})):
            if name in _MEDIA:
                raise Bad(
                    f'it has "{name}", and llmgw trains only on text', f"list {name} in ignore_fields to do without"
                )
            self._note(name)
        return example

    def _is_wanted(self, given: dict[str, Any]) -> bool:
        """KTO's format has bad answers too, with the label false. Other labels are only categories."""
        label = str(given.get("label", "")).strip().lower() if "label" not in self._columns.values() else ""
        if label in ("0", "0.0"):
            hint = "if that marks a bad answer, write false; otherwise list label in the job's ignore_fields"
            raise Bad('"label" is 0', hint)
        if label in ("true", "false"):
            del given["label"]
        if label == "false":
            self.left_out["examples with the label false"] += 1
            return False
        weight = given.pop("weight", None) if "weight" not in self._columns.values() else None
        if weight not in (None, "") and not counts("weight", weight):
            self.left_out["examples with the weight 0"] += 1
            return False
        return True

    def _take(self, given: dict[str, Any]) -> Example | None:
        """It takes the fields that it uses out of `given`."""
        names = self._names(given)
        values = {role: given[name] for role, name in names.items()}
        for name in set(names.values()):
            del given[name]
        if "text" in values:
            return {"text": text(names["text"], values["text"])}
        if "messages" in values:
            messages = read_messages(names["messages"], values["messages"], self._ignored, self._note)
        else:
            messages = self._history(given.pop("history", None)) + self._pair(names, values, given)
        _add_context(messages, text("context", values.get("context"), may_be_empty=True))
        _add_system(messages, text("system", values.get("system"), may_be_empty=True))
        if not self._trim(messages):
            return None
        if thoughts := text("reasoning", values.get("reasoning"), may_be_empty=True):
            messages[-1].setdefault("reasoning_content", thoughts)
        tools = read_tools(values["tools"]) if values.get("tools") else []
        options = plain(parsed("chat_template_kwargs", given.pop("chat_template_kwargs", None) or {}))
        if not isinstance(options, dict):
            raise Bad('"chat_template_kwargs" must be an object')
        example = {"messages": messages, "tools": tools, "chat_template_kwargs": options}
        return {key: value for key, value in example.items() if value}

    def _names(self, given: Mapping[str, Any]) -> dict[str, str]:
        """The field for each part of the example."""
        names = {role: name for role, name in self._columns.items() if name in given}
        if missing := sorted(self._columns.keys() & {"question", "answer", "messages", "text"} - names.keys()):
            raise Bad(f'it has no "{self._columns[missing[0]]}", which `columns` names as the {missing[0]}')
        others = [name for name in given if name not in names.values()]
        found = {role: [name for name in known if name in others] for role, known in _NAMES.items()}
        if first := [pair for pair in FIRST_PAIRS if set(pair) <= set(others)]:
            found["question"], found["answer"] = [pair[0] for pair in first], [pair[1] for pair in first]
        found["question"] = found["question"] or ["input"] * ("input" in others)
        found |= {role: [name] * (role in names) for role, name in self._columns.items()}
        self._unmet -= given.keys()
        is_pair = bool(found["question"] and found["answer"])
        if "text" in names or (
            given.keys() & {"text"} and not any(found[role] for role in ("question", "answer", "messages"))
        ):
            return {"text": names.get("text", "text")}
        if found["messages"] and ("messages" in names or not (names.keys() & {"question", "answer"} or first)):
            found["question"] = found["answer"] = []
        elif is_pair and names.keys() & {"question", "answer"}:
            found["messages"] = []
        elif "answer" in names and isinstance(given[names["answer"]], list):
            found["messages"] = []  # a whole conversation, as the "chosen" of some preference data is
        elif not is_pair or found["messages"]:
            raise _unknown_form(given, is_pair)
        if several := next((each for each in found.values() if len(each) > 1), None):
            raise Bad(f'it has both "{several[0]}" and "{several[1]}"', "choose one with `columns` in the job")
        if given.keys() >= {"chosen", "rejected"} and "answer" not in names:
            raise _unknown_form(given, False)
        return {role: each[0] for role, each in found.items() if each}

    def _pair(self, names: Mapping[str, str], values: Mapping[str, Any], given: dict[str, Any]) -> list[Message]:
        """In TRL's format either may be a list of messages, and only the completion is trained on."""
        in_cells = all(_MESSAGES_AS_TEXT.match(str(values.get(part))) for part in ("question", "answer"))

        def side(part: str, role: str) -> list[Message]:
            if in_cells or isinstance(values[part], list):
                return read_messages(names[part], values[part], self._ignored, self._note)
            return [{"role": role, "content": text(names[part], values[part])}]

        answers = side("answer", "assistant")
        if "question" not in values or any(message["role"] == "user" for message in answers[:2]):
            return answers
        asked = side("question", "user")
        for message in (each for each in asked if each["role"] == "assistant"):
            message["weight"] = 0
        if asked and (more := text("input", given.pop("input", None), may_be_empty=True)):
            asked[-1]["content"] += f"\n\n{more}"
        return asked + answers

    def _history(self, history: Any) -> list[Message]:
        """Alpaca's earlier turns."""
        turns = parsed("history", history or [])
        if not isinstance(turns, list) or not all(isinstance(turn, list) and len(turn) == 2 for turn in turns):
            raise Bad('"history" must be a list of pairs of a question and an answer')
        roles = "user", "assistant"
        return [
            {"role": role, "content": text("history", said)}
            for turn in turns
            for role, said in zip(roles, turn, strict=True)
        ]

    def _trim(self, messages: list[Message]) -> bool:
        """Ends them with the last answer that is trained on. Says whether there is one."""
        answers = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
        if not answers or not any(message["role"] == "user" for message in messages[: answers[-1]]):
            raise Bad("the messages must have a question, and after it the assistant's answer")
        if answers[0] == 0:
            messages[0]["weight"] = 0  # it stays as context
            self.left_out["answers that open a conversation"] += 1
        trained = [at for at in answers if "weight" not in messages[at]]
        if not trained:
            self.left_out["examples in which every answer has the weight 0"] += 1
        elif answers[-1] + 1 < len(messages):
            self.left_out["questions that no answer follows"] += 1
        del messages[max(trained, default=-1) + 1 :]
        return bool(trained)


def _unknown_form(given: Mapping[str, Any], is_several: bool) -> Bad:
    if given.keys() >= {"chosen", "rejected"}:
        hint = "to train on the better answers alone, write `columns: {answer: chosen}` in the job"
        return Bad('it has "chosen" and "rejected", and llmgw does not train on preferences', hint)
    found = ", ".join(f'"{name[:60]}"' for name in list(given)[:6]) or "no field"
    return Bad(f"it has {found}, which is {'more than one' if is_several else 'no'} known form", EXPECTED)


def _add_context(messages: list[Message], context: str) -> None:
    if context and (first := next((message for message in messages if message["role"] == "user"), None)):
        first["content"] = f"{context}\n\n{first['content']}"


def _add_system(messages: list[Message], system: str) -> None:
    own = [message["content"] for message in messages if message["role"] == "system"]
    if system and own and system not in own:
        raise Bad('it has a "system" field, and another system message', "keep one, or list system in ignore_fields")
    if system and not own:
        messages.insert(0, {"role": "system", "content": system})
