"""Sends checks to one engine."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping, Sequence
from http.client import HTTPException
from typing import Callable

from llmgw.agent import probe
from llmgw.agent.checks.answers import Mismatch, expectation, mismatch, shown, text_of
from llmgw.protocol.check_body import encoded
from llmgw.protocol.launch import StoredReplica, addressed
from llmgw.protocol.readiness import CheckResult, EngineCheck, Proof, Readiness, failure_text

MAX_ANSWER_BYTES = 2**27
_SHOWN = 300  # characters of a request or an answer, in a message
_BUSY = (429, 503)


class Checker:
    def __init__(self, launch: StoredReplica, redact: Callable[[str], str], loaded: Mapping[str, str]) -> None:
        """`loaded` has the id of each adapter that the engine has."""
        self._launch, self._redact, self._loaded = launch, redact, loaded
        self.proof: Proof = {"kind": None, "sensible": False, "warning": ""}

    def of_model(self, readiness: Readiness) -> Iterator[CheckResult]:
        """The results that count, for the model without adapters. It fills in `proof`."""
        yield from self._small_request(readiness)
        if question := readiness["questions"].get(self.proof["kind"] or ""):
            result = self._ask(question)
            self.proof["sensible"] = result["passed"]
            if readiness["must_make_sense"]:
                yield result
        yield from (self._ask(check) for check in readiness["checks"] if "adapter" not in check)

    def of_adapter(
        self, name: str, request: EngineCheck | None, checks: Sequence[EngineCheck]
    ) -> Iterator[CheckResult]:
        """`request` is the small request that the model has served."""
        if request:
            yield self._ask({**request, "name": f"{request['name']} for the adapter {name}", "adapter": name})
        yield from (self._ask(check) for check in checks if check.get("adapter") == name)

    def _small_request(self, readiness: Readiness) -> Iterator[CheckResult]:
        """An error for the likeliest kind is a failure. An error for another kind is one only if no kind is served."""
        refused, errors = [], []
        for kind, request in readiness["requests"].items():
            result = self._ask(request)
            if result["passed"]:
                self.proof["kind"] = kind
                yield result
                return
            if not readiness["certain"] and result["status"] and (result["status"] < 500 or result["status"] == 501):
                refused.append(result)
                continue
            errors.append(result)
            if not refused:
                break
        if errors or (refused and readiness["must_serve"]):
            yield (errors or refused)[0]
        elif refused:
            self.proof["warning"] = f"it refuses {refused[0]['name']} with {refused[0]['got']}"

    def _ask(self, check: EngineCheck) -> CheckResult:
        status, answer = self._send(check)
        busy_until = time.monotonic() + self._launch["hung_after"]
        while status in _BUSY and time.monotonic() < busy_until:
            time.sleep(0.5)
            status, answer = self._send(check)
        wrong: Mismatch | None
        if not status or not 200 <= status < 300:
            wrong = Mismatch(expectation(check), f"status {status}, {answer}" if status else answer)
        else:
            wrong = mismatch(check, answer)
        expected, got = wrong or (expectation(check), shown(text_of(check, answer)))
        request = f"GET {check['path']}" if check["body"] is None else f"{check['path']} {shown(check['body'])}"
        result: CheckResult = {
            "name": check["name"],
            "passed": not wrong,
            "status": status,
            "asked": self._brief(shown(check["prompt"]) if "prompt" in check else request),
            "expected": self._brief(expected),
            "got": self._brief(got),
        }
        return {**result, "hint": check["hint"]} if wrong and "hint" in check and "adapter" not in check else result

    def _brief(self, text: str) -> str:
        text = self._redact(text).strip()
        return " ".join(text[:_SHOWN].splitlines()) + "..." * (len(text) > _SHOWN)

    def _send(self, check: EngineCheck) -> tuple[int | None, str]:
        """The status and the body, or None and what went wrong. A first request can take as long as a start."""
        launch, limit = self._launch, self._launch["start_timeout"]
        body, content_type = self._body(check)
        sent = "GET" if body is None else "POST", body, {"Content-Type": content_type, **probe.auth_header(launch)}
        deadline, answer = time.monotonic() + limit, bytearray()
        try:
            with probe.request(launch["ports"]["http"], check["path"], limit, *sent) as response:
                while time.monotonic() < deadline and len(answer) <= MAX_ANSWER_BYTES:
                    if not (data := response.read1(2**20)):
                        return response.status, answer.decode(errors="replace")
                    answer += data
        except (OSError, HTTPException) as error:
            if time.monotonic() < deadline:
                return None, f"no answer ({getattr(error, 'strerror', None) or error})"
        if len(answer) > MAX_ANSWER_BYTES:
            return None, f"an answer past the limit of {MAX_ANSWER_BYTES // 2**20} MiB"
        return None, f"no answer in {limit:.0f}s ({launch.get('start_timeout_setting', 'policy.start_timeout')})"

    def _body(self, check: EngineCheck) -> tuple[bytes | None, str]:
        if check["body"] is None:
            return None, "application/json"
        api, model = self._launch.get("api") or {"routes": (), "workflows": {}}, self._launch["replica"]["model"]
        return encoded(check, {} if api["workflows"] else addressed(api, model, check.get("adapter"), self._loaded))


def first_failure(results: Iterator[CheckResult]) -> str | None:
    return next((failure_text(result) for result in results if not result["passed"]), None)
