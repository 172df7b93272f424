"""Where compiled code and shape profiles are kept: on disk, in Redis, or for the life of one process."""

from lampwork.store.disk import DiskStore, open_store
from lampwork.store.documents import Document, disk_document, remote_document
from lampwork.store.faults import CacheWarning
from lampwork.store.keys import make_key
from lampwork.store.scratch import private_copy
from lampwork.store.shelves import Item, Shelf, open_shelf
from lampwork.store.upkeep import Usage, cache_usage, clear_cache

__all__ = [
    "CacheWarning",
    "DiskStore",
    "Document",
    "Item",
    "Shelf",
    "Usage",
    "cache_usage",
    "clear_cache",
    "disk_document",
    "make_key",
    "open_shelf",
    "open_store",
    "private_copy",
    "remote_document",
]
