"""The part of a launch that describes its container."""

from llmgw.control.downloads import plain
from llmgw.engines.base import Engine, Placed, Recipe
from llmgw.model.desired import Node
from llmgw.model.images import Registry, in_registry
from llmgw.model.secret import Env
from llmgw.protocol.containers import PASSWORD, Container, Pull


def container(part: Placed, recipe: Recipe, engine: Engine) -> Container:
    settings = part.settings
    assert settings.image and part.runtime
    return {
        **in_image(settings.image, part.runtime, part.node, {**settings.env, **part.profile.env}),
        "entrypoint": not (settings.command or engine.program),
        "in_scratch": recipe.needs_scratch,
        "port": part.fixed_port,
        "args": settings.container_args,
    }


def in_image(image: str, runtime: str, node: Node, own: Env) -> Container:
    """`own` has the variables of the engine and the profile, or of the job."""
    return {
        "runtime": runtime,
        "image": image,
        "pull": _pull(image, node),
        "entrypoint": False,
        "in_scratch": True,
        "port": None,
        "env": plain({**_without_paths(node.env), **own}),
        "args": (),
    }


def env_outside(image: str, node: Node, own: Env) -> Env:
    """For the downloads and the runtime, and with every secret."""
    env = {**node.env, **_without_paths(own)}
    password = _registry(image, node).password
    return {**env, PASSWORD: password} if password else env


def _without_paths(env: Env) -> Env:
    """A path in a node's `env` is one of the node, and a path in an engine's or a profile's is one of the image."""
    return {name: value for name, value in env.items() if not (isinstance(value, str) and value.startswith(("/", "~")))}


def _registry(written: str, node: Node) -> Registry:
    image = in_registry(written)
    return (image and node.registries.get(image.registry)) or Registry()


def _pull(written: str, node: Node) -> Pull | None:
    if not (image := in_registry(written)):
        return None
    registry = _registry(written, node)
    return {
        "registry": image.registry,
        "reference": image.reference,
        "username": registry.username,
        "insecure": registry.insecure or image.on_loopback,
    }
