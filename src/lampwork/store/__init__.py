"""Where compiled code and shape profiles are kept: on disk, in Redis, or for the life of one process."""

from lampwork.store.buckets import Bucket, StoredEntry, open_bucket
from lampwork.store.disk import DiskStore, open_store
from lampwork.store.documents import Document, disk_document, remote_document
from lampwork.store.faults import CacheWarning
from lampwork.store.keys import make_key
from lampwork.store.scratch import private_copy, private_library
from lampwork.store.upkeep import Usage, cache_usage, clear_cache

__all__ = [
    "Bucket",
    "CacheWarning",
    "DiskStore",
    "Document",
    "StoredEntry",
    "Usage",
    "cache_usage",
    "clear_cache",
    "disk_document",
    "make_key",
    "open_bucket",
    "open_store",
    "private_copy",
    "private_library",
    "remote_document",
]
