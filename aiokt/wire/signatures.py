"""Signatures and annotations of the user's code, which may use names that exist only for type checkers.

From Python 3.14 an annotation is evaluated when it is read, so the usual ways to read one raise NameError.
Here such a name becomes a ForwardRef.
"""

import inspect
import sys
from collections.abc import Callable
from typing import Any

if sys.version_info >= (3, 14):
    import annotationlib

    def signature_of(function: Callable[..., Any]) -> inspect.Signature:
        try:
            return inspect.signature(function, annotation_format=annotationlib.Format.FORWARDREF)
        except Exception:  # An annotation is the user's code, and may raise anything.
            return inspect.signature(function, annotation_format=annotationlib.Format.STRING)

    def annotations_of(owner: Callable[..., Any]) -> dict[str, Any]:
        """Those of a function, or of a class without its bases."""
        try:
            return annotationlib.get_annotations(owner, format=annotationlib.Format.FORWARDREF)
        except Exception:
            return annotationlib.get_annotations(owner, format=annotationlib.Format.STRING)

else:
    signature_of = inspect.signature
    annotations_of = inspect.get_annotations
