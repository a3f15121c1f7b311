"""Many clients that use, load, replace and unload adapters at once, and check every answer."""

import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from parity import matches

_CLIENTS, _TENANTS = 12, 7
_WEIGHTS = {"ask": 12, "ask_base": 1, "hang_up": 2, "load": 4, "load_bad": 1, "unload": 1}


class Tenant:
    """One adapter name. Its changes follow each other, while requests overlap them."""

    def __init__(self, name, link):
        self.name, self.link = name, link
        self.changing, self._books = threading.Lock(), threading.Lock()
        self.version, self._possible, self._watchers = None, {None}, {}

    def watch(self):
        with self._books:
            self._watchers[threading.get_ident()] = set(self._possible)

    def versions_since_watched(self):
        with self._books:
            return self._watchers.pop(threading.get_ident())

    def begin_change(self, *coming):
        with self._books:
            for versions in (self._possible, *self._watchers.values()):
                versions.update(coming)

    def end_change(self, version, may_come_back=False):
        with self._books:
            self.version, self._possible = version, self._possible if may_come_back else {version}


class Soak:
    def __init__(self, server, cases, bad_paths, folder):
        """`cases` share one prompt. That of None is the base model's."""
        self._server, self._cases, self._bad_paths = server, cases, bad_paths
        self._in_place = {"load_inplace": True} if server.replaces_in_place else {}
        self._prompt = cases[None].prompt
        self.tenants = [Tenant(f"tenant-{n}", folder / f"latest-{n}") for n in range(_TENANTS)]

    def run(self, seeds):
        """One operation for each seed. Returns how often each outcome came."""
        with ThreadPoolExecutor(_CLIENTS) as clients:
            return Counter(clients.map(self._operate, seeds))

    def _operate(self, seed):
        rng = random.Random(seed)
        (operation,) = rng.choices([*_WEIGHTS], [*_WEIGHTS.values()])
        return getattr(self, operation)(rng.choice(self.tenants), rng)

    def ask(self, tenant, rng):
        tenant.watch()
        status, answer = self._server.complete(tenant.name, self._prompt)
        possible = tenant.versions_since_watched()
        if None in possible and self._server.is_gone(status, answer):
            return "not loaded"
        assert status == 200, answer
        found = {version for version, case in self._cases.items() if matches(case, answer)}
        assert found & (possible - {None}), f"{tenant.name} answered as {found}, not {possible}"
        return "answered" if len(possible) == 1 else "answered during a change"

    def ask_base(self, tenant, rng):
        status, answer = self._server.complete("base", self._prompt)
        assert status == 200 and matches(self._cases[None], answer)
        return "answered"

    def hang_up(self, tenant, rng):
        with self._server.long_request(tenant.name, self._prompt, rng.random() < 0.5):
            time.sleep(rng.choice([0, 0.01, 0.05, 0.3]))
        return "hung up"

    def load(self, tenant, rng):
        version = rng.choice([name for name in self._cases if name])
        path = self._cases[version].path
        with tenant.changing:
            outcome = "replaced" if tenant.version else "loaded"
            tenant.begin_change(version, version if self._server.replaces_in_place else None)
            if rng.random() < 0.5:  # the same path as before, for other weights
                tenant.link.with_suffix(".new").symlink_to(path)
                path = tenant.link.with_suffix(".new").replace(tenant.link)
            status, text = self._server.replace(tenant.name, path)
            assert status == 200, text
            tenant.end_change(version)
        return outcome

    def load_bad(self, tenant, rng):
        with tenant.changing:
            path = rng.choice(self._bad_paths)
            status, text = self._server.load(tenant.name, path, **self._in_place)
        assert status in (400, 404), text
        return "refused"

    def unload(self, tenant, rng):
        with tenant.changing:
            tenant.begin_change(None)
            status, _ = self._server.unload(tenant.name)
            unloaded = (404,) if self._in_place else (200, 400)
            assert status in ((200,) if tenant.version else unloaded)
            tenant.end_change(None, may_come_back=not self._in_place)
        return "unloaded"
