"""Reads an engine's own token counts, in OpenAI's, Anthropic's and llama.cpp's forms."""

from dataclasses import dataclass

import msgspec


class _Details(msgspec.Struct):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None  # all that some rerankers give
    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_input_tokens: int | None = None  # Anthropic counts these two apart from `input_tokens`
    cache_creation_input_tokens: int | None = None
    prompt_tokens_details: _Details | None = None
    input_tokens_details: _Details | None = None


class _Timings(msgspec.Struct):
    prompt_n: int = 0
    predicted_n: int = 0
    cache_n: int = 0


class _Nested(msgspec.Struct):
    usage: _Usage | None = None


class _Choice(msgspec.Struct):
    index: int | None = None


class _Counted(msgspec.Struct):
    """An answer, or an event of a stream. The decoder skips all else in it."""

    usage: _Usage | None = None
    timings: _Timings | None = None
    message: _Nested | str | None = None  # of the event that begins Anthropic's stream
    response: _Nested | str | None = None  # of the events of /v1/responses
    choices: list[_Choice] | None = None
    index: int | None = None  # on llama.cpp's own routes, which have no `choices`


_decode = msgspec.json.Decoder(_Counted | list[_Counted]).decode


@dataclass(slots=True)
class Tokens:
    prompt: int = 0  # with the cached ones
    completion: int = 0
    cached: int = 0
    counted: bool = False  # by the engine, up to the answer's end
    estimated: bool = False
    _several: "dict[int, Tokens] | None" = None

    def read_answer(self, body: bytes) -> None:
        """A request with several prompts may get a list of answers."""
        parts = _parts(body)
        if len(parts) == 1:
            return self._read(parts[0])
        for index, part in enumerate(parts):
            self._read_one_of_several(index, part)
        return None

    def read_event(self, event: bytes) -> bool:
        """Says whether the event has counts and nothing else. Counts beside a choice are that choice's alone."""
        parts = _parts(event.partition(b"data:")[2])
        for part in parts:
            if (index := part.choices[0].index if part.choices else part.index) is None:
                self._read(part)
            else:
                self._read_one_of_several(index, part)
        return any(part.usage and part.choices == [] for part in parts)

    def _read_one_of_several(self, index: int, part: _Counted) -> None:
        (own := Tokens())._read(part)
        if own.counted:
            several = self._several = {**(self._several or {}), index: own}
            self.prompt = sum(each.prompt for each in several.values())
            self.completion = sum(each.completion for each in several.values())
            self.cached, self.counted = sum(each.cached for each in several.values()), True

    def estimate(self, prompt: int, completion: int) -> None:
        self.prompt, self.completion, self.estimated = self.prompt or prompt, completion, True

    def _read(self, part: _Counted) -> None:
        if usage := part.usage or (part.response.usage if isinstance(part.response, _Nested) else None):
            self._read_prompt(usage)
            self.completion, self.counted = max(0, usage.completion_tokens or usage.output_tokens or 0), True
            self.prompt = self.prompt or max(0, (usage.total_tokens or 0) - self.completion)
        elif isinstance(part.message, _Nested) and part.message.usage:
            self._read_prompt(part.message.usage)
        elif timings := part.timings:
            self.cached, self.completion, self.counted = max(0, timings.cache_n), max(0, timings.predicted_n), True
            self.prompt = max(0, timings.prompt_n) + self.cached

    def _read_prompt(self, usage: _Usage) -> None:
        if (fresh := usage.input_tokens if usage.prompt_tokens is None else usage.prompt_tokens) is not None:
            apart = (usage.cache_read_input_tokens or 0) + (usage.cache_creation_input_tokens or 0)
            details = usage.prompt_tokens_details or usage.input_tokens_details
            self.prompt = max(0, fresh + (apart if usage.prompt_tokens is None else 0))
            self.cached = max(0, usage.cache_read_input_tokens or (details.cached_tokens if details else 0) or 0)


def _parts(data: bytes) -> list[_Counted]:
    try:
        found = _decode(data)
    except (msgspec.MsgspecError, RecursionError, UnicodeError):
        return []
    return found if isinstance(found, list) else [found]
