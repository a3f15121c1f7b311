"""SGLang loads a dropped adapter again for a request. Such a load must find the same weights.

Its scheduler cannot tell that load from a user's, so the front end marks the adapter's new id.
"""

import functools
import uuid
from contextvars import ContextVar
from typing import Any

from moelora_patches.patching import HostMethod

_MARK = "again-"
_is_for_request = ContextVar("moelora_is_for_request", default=False)


def is_second_read(ref: Any) -> bool:
    return ref.lora_id.startswith(_MARK)


def decorate_resolve(host_resolve: HostMethod) -> HostMethod:
    @functools.wraps(host_resolve)
    async def resolve_lora_path(*arguments: Any, **options: Any) -> Any:
        token = _is_for_request.set(True)
        try:
            return await host_resolve(*arguments, **options)
        finally:
            _is_for_request.reset(token)

    return resolve_lora_path


def decorate_reference(host_class: HostMethod) -> HostMethod:
    def make_reference(**fields: Any) -> Any:
        marked = {"lora_id": _MARK + uuid.uuid4().hex} if _is_for_request.get() else {}
        return host_class(**fields, **marked)

    return make_reference
