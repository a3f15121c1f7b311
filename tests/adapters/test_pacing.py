"""A read beside the engine's steps pauses for them, and no other read does."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextvars import copy_context

from reading_back import Loaded
from trainers import Base, per_expert, train

from moelora_plugin.adapters import pacing
from moelora_plugin.pool.loader import Loader


def in_the_background(loader, read):
    loader.start(1, read)
    while not (finished := loader.take_finished()):
        time.sleep(0.01)
    return finished[1]


def test_only_a_read_beside_steps_pauses_and_its_result_is_the_same(tmp_path, mocker):
    base = Base(experts=16, layers=2)
    per_expert(train(base)).write(tmp_path / "adapter")
    mocker.patch.object(pacing, "_WORK_SECONDS", 0)
    clock = mocker.patch.object(pacing, "time", monotonic=time.monotonic)

    def read():
        return Loaded(base, tmp_path / "adapter").packed.digest

    digest = read()
    clock.sleep.assert_not_called()

    loader = Loader(None)
    assert in_the_background(loader, read) == digest
    clock.sleep.assert_not_called()

    loader.are_steps_running, paused = True, set()
    clock.sleep.side_effect = lambda _: paused.add(threading.current_thread().name.split("_")[0])
    assert in_the_background(loader, read) == digest
    tensors = 16 * 2 * 3 * 2
    assert clock.sleep.call_count >= 3 * tensors  # as each is parsed, mapped and sorted
    assert paused == {"moelora-read", "moelora-pack"}


def test_the_threads_of_a_read_share_one_pause(mocker):
    has_begun, may_end = threading.Event(), threading.Event()
    clock = mocker.patch.object(pacing, "time")
    clock.monotonic.return_value = 0
    clock.sleep.side_effect = lambda _: (has_begun.set(), may_end.wait(10))
    with pacing.with_pauses(lambda: True), ThreadPoolExecutor(2) as pool:
        clock.monotonic.return_value = 1
        pool.submit(copy_context().run, pacing.give_way)
        assert has_begun.wait(10)
        second = pool.submit(copy_context().run, pacing.give_way)
        assert not wait([second], 0.1).done
        may_end.set()
    assert clock.sleep.call_count == 1
