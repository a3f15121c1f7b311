"""Serves each target of a family, and compares with the checkpoint that has it merged."""

import importlib
import os
import re
import traceback

from from_transformers import FromTransformers
from judging import LIMITS, batch, distance, judge, mixed
from random_weights import is_embedding

from moelora_plugin import compat
from moelora_plugin.compat.sweep_result import TOGETHER, Run, Target
from moelora_plugin.errors import AdapterError
from moelora_plugin.scheduling.refusals import MARK


class _Sweep:
    def __init__(self, driver, recipe, device, folder):
        self._driver, self._recipe, self._device, self._folder = driver, recipe, device, folder
        kind = FromTransformers if recipe.transformers else driver.FromParameters
        self._source = kind(recipe, folder)
        self.targets, self.notes = {}, [recipe.note]
        self._served = {}

    def _start(self, checkpoint, **options):
        return self._driver.Engine(self._recipe, self._device, checkpoint, **options)

    def _merged(self, target):
        return self._folder / target / "merged"

    def serve(self):
        self._engine = self._start(self._source.base, **self._driver.lora_options(self._recipe))
        self.model_class = self._engine.model_class()
        self._engine.logprobs()  # if this fails, no adapter is at fault
        targets = self._source.targets()
        ends = {one: targets.pop(one) for one in list(targets) if is_embedding(targets[one][0])}
        taken = [names for target, names in targets.items() if self._serve(target, names)]
        if taken:
            self._serve(TOGETHER, [name for names in taken for name in names])
        self._engine.stop()
        lora = self._driver.lora_options(self._recipe, list(ends))
        self._engine = self._start(self._source.base, **lora)
        for target, names in ends.items():
            self._serve(target, names)
        self._engine.stop()

    def _serve(self, target, names):
        folder = self._folder / target / "adapter"
        self._source.write(names, folder, self._merged(target))
        try:
            adapter = self._engine.add(folder)
        except AdapterError as error:
            cause = re.sub(rf"^{MARK}'.*?': ", "", str(error))
            cause = re.sub(r"'[^' ]+'", "MODULE", cause)
            self.targets[target] = Target("refused", cause=cause)
            return False
        self._served[target] = self._engine.logprobs(adapter)
        return True

    def _peft(self, checkpoint):
        return self._source.logprobs(checkpoint, [one.tokens for one in batch(self._device)])

    def _peft_base(self, base):
        """None unless transformers can be a second reference."""
        if self._source.logprobs is None or self._device == "gpu" or self._recipe.method != "whole":
            return None
        try:
            theirs = self._peft(self._source.base)
        except Exception:
            traceback.print_exc()
            self.notes.append("transformers cannot run this tiny model")
            return None
        if (gap := distance(base, theirs, self._device)) > LIMITS[self._device][0] / 2:
            self.notes.append(f"With no adapter, the host is {gap:.2g} from transformers")
            return None
        return theirs

    def compare(self):
        if TOGETHER not in self._served:
            return
        # Starting on this one shows whatever vLLM derives from a weight and a reload leaves stale.
        engine = self._start(self._merged(TOGETHER))
        together = engine.logprobs()
        engine.reload(self._source.base)
        base = engine.logprobs()
        peft_base = self._peft_base(base)
        for target, served in self._served.items():
            if target != TOGETHER:
                engine.reload(self._merged(target))
            expected = mixed(
                together if target == TOGETHER else engine.logprobs(), base, self._device
            )
            peft = peft_base and mixed(self._peft(self._merged(target)), peft_base, self._device)
            self.targets[target] = judge(served, expected, base, peft, self._device)
        engine.stop()


def run(host, recipe, device, folder):
    """It changes the process for good, so give each family its own."""
    release = compat.installed_version(host)
    if recipe.method == "not run":
        return Run(release, note=recipe.note)
    os.environ.update(recipe.variables)
    driver = importlib.import_module(f"on_{host}")
    driver.prepare(recipe, device)
    sweep = _Sweep(driver, recipe, device, folder)
    sweep.serve()
    sweep.compare()
    note = ". ".join(filter(None, sweep.notes))
    return Run(release, recipe.method, sweep.model_class, sweep.targets, note)
