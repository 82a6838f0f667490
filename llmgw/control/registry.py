"""Asks a registry for the digest that an image's tag stands for, by the OCI distribution API."""

import hashlib
import json
import re
from base64 import b64encode
from contextlib import suppress
from urllib.parse import urlencode, urlsplit

from llmgw.agent.web import Denied, get
from llmgw.model.errors import LlmgwError
from llmgw.model.images import DOCKER_HUB, Image
from llmgw.protocol.errors import Refusal

# An index comes first, so that one pin serves nodes of every architecture.
_MANIFESTS = (
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.docker.distribution.manifest.v2+json",
)
_MAX_BYTES = 4 * 2**20  # the specification's limit for a manifest


def digest_of(image: Image, login: tuple[str, str] | None, insecure: bool) -> str:
    host = f"registry-1.{DOCKER_HUB}" if image.registry == DOCKER_HUB else image.registry
    path = f"{host}/v2/{image.repository}/manifests/{image.tag}"
    try:
        manifest = _manifest(f"{_scheme(host, insecure or image.on_loopback)}://{path}", image, login)
        if not isinstance(json.loads(manifest), dict):
            raise ValueError
    except Denied as denied:
        raise LlmgwError(_why(denied, image, login)) from None
    except (ValueError, KeyError, TypeError, AttributeError):
        raise LlmgwError(f"{image.registry} does not answer as a registry of images does") from None
    return f"sha256:{hashlib.sha256(manifest).hexdigest()}"


def _scheme(host: str, may_be_plain: bool) -> str:
    """A server that speaks TLS answers plain HTTP with 400, or not at all."""
    if may_be_plain:
        with suppress(Refusal):
            try:
                get(f"http://{host}/v2/", {})
            except Denied as denied:
                return "https" if denied.status == 400 else "http"
            return "http"
    return "https"


def _manifest(url: str, image: Image, login: tuple[str, str] | None) -> bytes:
    accept = {"Accept": ", ".join(_MANIFESTS)}
    basic = {"Authorization": "Basic " + b64encode(":".join(login).encode()).decode()} if login else {}
    try:
        return get(url, accept, _MAX_BYTES)[0]
    except Denied as denied:
        if denied.status != 401:
            raise
        challenge = denied.challenge
    if not challenge.lower().startswith("bearer "):
        return get(url, accept | basic, _MAX_BYTES)[0]
    terms = dict(re.findall(r'(\w+)="([^"]*)"', challenge))
    if urlsplit(terms["realm"]).scheme not in ("https", urlsplit(url).scheme):
        raise LlmgwError(f"{image.registry} asks for a login that TLS would not protect")
    query = urlencode({"service": terms.get("service", ""), "scope": f"repository:{image.repository}:pull"})
    granted = json.loads(get(terms["realm"] + "?&"["?" in terms["realm"]] + query, basic, _MAX_BYTES)[0])
    token = granted.get("token") or granted["access_token"]
    return get(url, accept | {"Authorization": f"Bearer {token}"}, _MAX_BYTES)[0]


def _why(denied: Denied, image: Image, login: tuple[str, str] | None) -> str:
    if denied.status == 404:
        return f"{image.registry} has no tag {image.tag} of {image.repository}"
    if denied.status not in (401, 403):
        return str(denied)
    if login:
        return f"{image.registry} has no such image, or refuses it to the user {login[0]}; check the password"
    return f"{image.registry} has no such image, or wants a login; give one under registries in cluster.yaml"
