"""Where built files are kept, between processes or for the life of one."""

from lampwork.store.disk import CacheWarning, DiskStore, make_key, open_store

__all__ = ["CacheWarning", "DiskStore", "make_key", "open_store"]
