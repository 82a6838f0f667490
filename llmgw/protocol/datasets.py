"""Which files of a dataset's folder hold its training examples. A node downloads those, and a trainer reads them."""

import re
from collections.abc import Iterable
from posixpath import dirname

from llmgw.protocol.errors import Refusal

_FORMATS = ("parquet", "jsonl", "json", "csv", "tsv")  # a dataset may have its rows in several; the first counts
_METADATA = re.compile(r"(^|/)(\.|(dataset_infos?|dataset_dict|state|config|metadata|stats)\.json$)")
_TRAIN = re.compile(r"(?i)(^|[^a-z])train(ing)?([^a-z]|$)")
_OTHER_SPLIT = re.compile(r"(?i)(^|[^a-z])(test|testing|eval|dev|val|valid|validation)([^a-z]|$)")
_SHARD = re.compile(r"[-_.]?\d+(-of-\d+)?(-[0-9a-f]{8,})?(?=\.[a-z.]+$)")


def example_files(names: Iterable[str], where: str) -> list[str]:
    """The shards of the split `train`, or of the only split. Raises Refusal rather than mix subsets."""
    data = sorted(name for name in names if not _METADATA.search(name))
    of_format = ([name for name in data if name.endswith((f".{kind}", f".{kind}.gz"))] for kind in _FORMATS)
    found = next(filter(None, of_format), [])
    if not found:
        raise Refusal(f"{where} has no file of Parquet, JSON Lines, JSON or CSV")
    found = list(filter(_TRAIN.search, found)) or [name for name in found if not _OTHER_SPLIT.search(name)] or found
    if len({_SHARD.sub("", name) for name in found}) > 1:
        folders = sorted({dirname(name) for name in found})
        choices = folders if len(folders) > 1 and all(folders) else found
        raise Refusal(f"{where} has several sets of examples", fix=f"add one to its address: {', '.join(choices[:10])}")
    return found
