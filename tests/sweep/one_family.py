"""Serves each target of a family, and compares with the checkpoint that has it merged."""

import os
import re
import traceback

from from_parameters import FromParameters
from from_transformers import FromTransformers
from judging import LIMITS, batch, distance, judge, mixed
from random_weights import is_embedding
from scoring_engine import Engine

from moelora_patches.vllm.versions.release import installed
from moelora_plugin.compat.sweep_result import TOGETHER, Run, Target
from moelora_plugin.errors import AdapterError
from moelora_plugin.scheduling.refusals import MARK

_LORA = {"enable_lora": True, "max_lora_rank": 8}


class _Sweep:
    def __init__(self, recipe, device, folder):
        self._recipe, self._device, self._folder = recipe, device, folder
        self._source = (FromTransformers if recipe.transformers else FromParameters)(recipe, folder)
        self.targets, self.notes = {}, [recipe.note]
        self._served = {}

    def _start(self, checkpoint, **options):
        return Engine(self._recipe, self._device, checkpoint, **options)

    def _merged(self, target):
        return self._folder / target / "merged"

    def serve(self):
        lora = _LORA | {"lora_target_modules": self._recipe.lora_targets}
        self._engine = self._start(self._source.base, **lora)
        self.model_class = self._engine.model_class()
        self._engine.logprobs()  # if this fails, no adapter is at fault
        targets = self._source.targets()
        ends = {one: targets.pop(one) for one in list(targets) if is_embedding(targets[one][0])}
        taken = [names for target, names in targets.items() if self._serve(target, names)]
        if taken:
            self._serve(TOGETHER, [name for names in taken for name in names])
        self._engine.stop()
        lora["lora_target_modules"] = self._recipe.lora_targets and list(ends)
        self._engine = self._start(self._source.base, **lora, enable_lora_embedding_modules=True)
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
            self.notes.append(f"With no adapter, vLLM is {gap:.2g} from transformers")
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


def _replace_kernels(recipe):
    import each_layer
    import stand_ins

    if recipe.method != "whole":
        stand_ins.without_attention()
    if recipe.stand_ins:
        getattr(stand_ins, recipe.stand_ins)()
    if recipe.method == "each layer":
        each_layer.install()


def run(recipe, device, folder):
    """It changes the process for good, so give each family its own."""
    if recipe.method == "not run":
        return Run(installed(), note=recipe.note)
    os.environ.update(recipe.variables)
    if device == "cpu":
        _replace_kernels(recipe)
    sweep = _Sweep(recipe, device, folder)
    sweep.serve()
    sweep.compare()
    note = ". ".join(filter(None, sweep.notes))
    return Run(installed(), recipe.method, sweep.model_class, sweep.targets, note)
