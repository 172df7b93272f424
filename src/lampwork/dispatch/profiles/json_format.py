"""Profiles as JSON. `docs/caching.md` describes the format. What is read may have come from anyone."""

from __future__ import annotations

import json
from typing import Any

from lampwork.dispatch.profiles.json_sizes import decode_sizes, encode_sizes, of_type
from lampwork.dispatch.profiles.profile import FunctionProfile, Profile

VERSION = 1


class DamagedProfile(Exception):
    pass


class NewerProfile(Exception):
    pass


def encode_profile(profile: Profile) -> bytes:
    functions = [
        {
            "name": function.name,
            "file": function.file,
            "line": function.line,
            "content_hash": function.content_hash,
            "sources": {name: encode_sizes(sizes) for name, sizes in function.records.items()},
        }
        for function in profile.records.values()
    ]
    return json.dumps({"version": VERSION, "functions": functions}).encode()


def decode_profile(text: bytes) -> Profile:
    try:
        document = json.loads(text)
        if of_type(document["version"], int) > VERSION:
            raise NewerProfile
        return Profile().updated(map(_decode_function, of_type(document["functions"], list)))
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise DamagedProfile from error


def _decode_function(function: Any) -> FunctionProfile:
    name, file, content_hash = (of_type(function[key], str) for key in ("name", "file", "content_hash"))
    records = {source: decode_sizes(sizes) for source, sizes in of_type(function["sources"], dict).items()}
    return FunctionProfile(name, file, of_type(function["line"], int), content_hash, records)
