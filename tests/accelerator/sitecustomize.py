"""With this folder on PYTHONPATH, a process that a test starts pretends too, but only once it imports Dynamo."""

from lampwork.integrations.post_import import when_imported


def _pretend():
    import pretence

    pretence.pretend()


when_imported("torch._dynamo", _pretend)
