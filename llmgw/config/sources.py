"""Settings that say where weights are."""

from llmgw.config.entry import Entry
from llmgw.model.source import FORM, hub_source, respelt


def check_source(entry: Entry, key: str = "source") -> None:
    source = entry.get(key, "")
    if source.startswith("hf://") and not hub_source(source):
        meant = respelt(source)
        entry.refuse(key, f'"{key}" is not of the form {FORM}', f"write {meant}" if meant else "")
