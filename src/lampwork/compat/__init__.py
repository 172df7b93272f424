"""The only package that imports torch's private modules, or knows torch's version."""

import torch

from lampwork.compat.versions import warn_if_untested

warn_if_untested(torch.__version__)  # before any of those imports can fail
