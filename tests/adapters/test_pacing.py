"""A read beside the engine's steps pauses for them, and no other read does."""

import time

from reading_back import Loaded
from trainers import Base, per_expert, train

from moelora_plugin.adapters import pacing
from moelora_plugin.residency.loader import Loader


def test_only_a_background_read_pauses_and_its_result_is_the_same(tmp_path, mocker):
    base = Base(experts=16, layers=2)
    per_expert(train(base)).write(tmp_path / "adapter")
    mocker.patch.object(pacing, "_WORK_SECONDS", 0)
    clock = mocker.patch.object(pacing, "time", monotonic=time.monotonic)

    def read():
        return Loaded(base, tmp_path / "adapter").packed.digest

    digest = read()
    clock.sleep.assert_not_called()

    loader = Loader(None)
    loader.start(1, read)
    while not (finished := loader.take_finished()):
        time.sleep(0.01)
    assert finished == {1: digest}
    tensors = 16 * 2 * 3 * 2
    assert clock.sleep.call_count >= 3 * tensors  # as each is parsed, mapped and sorted
