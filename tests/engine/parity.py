"""Requests whose right answer is beyond doubt, and the check of an engine's answers."""

import random
import statistics
from dataclasses import dataclass

from toy_adapters import make_adapter
from toy_models import VOCABULARY, make_model

from moelora_plugin.demo.reference import Reference, score

TOLERANCE = 0.02
NEW_TOKENS = 3
TOP_LOGPROBS = 5
# Several times what float16 rounding moves a router logit and a logprob.
_ROUTER_MARGIN = 0.02
_TOKEN_MARGIN = 0.05


@dataclass(frozen=True)
class Case:
    adapter: str | None
    path: str | None
    prompt: list[int]
    continuation: list[int]
    reference: Reference
    base_reference: Reference


class Toy:
    """A tiny model on disk, whose adapters and cases are made on first use."""

    def __init__(self, family, folder):
        self.family = family
        self.folder = folder
        self.path = str(folder / "base")
        self._models = {None: make_model(family, self.path)}
        self._cases = {}

    def model(self, adapter):
        if adapter not in self._models:
            self._models[adapter] = make_adapter(adapter, self.model(None), self.folder / adapter)
        return self._models[adapter]

    def adopt(self, adapter, saved, model):
        """An adapter that PEFT did not write, and the model that has it merged in."""
        saved.write(self.folder / adapter)
        self._models[adapter] = model
        return adapter

    def adapter_path(self, adapter):
        self.model(adapter)
        return adapter and str(self.folder / adapter)

    def case(self, adapter, length=10):
        if (adapter, length) not in self._cases:
            self._cases[adapter, length] = self.case_against(self.model(adapter), adapter, length)
        return self._cases[adapter, length]

    def case_against(self, model, adapter, length=10):
        """A request for `adapter` that should be answered as `model` answers it."""
        (tokens,) = _tokens_without_ties([model], length, random.Random(f"{adapter} {length}"))
        return self._case(model, adapter, tokens)

    def cases_of_one_prompt(self, adapters, length):
        """By adapter. A prefix cache that ignored the weights would mix them up."""
        models = [self.model(adapter) for adapter in adapters]
        sequences = _tokens_without_ties(models, length, random.Random(length))
        return dict(zip(adapters, map(self._case, models, adapters, sequences), strict=True))

    def _case(self, model, adapter, tokens):
        return Case(
            adapter,
            self.adapter_path(adapter),
            tokens[:-NEW_TOKENS],
            tokens[-NEW_TOKENS:],
            score(model, tokens),
            score(self.model(None), tokens),
        )


def _tokens_without_ties(models, length, rng):
    """A prompt with each model's greedy continuation, in which rounding can change no choice."""
    prompt = [rng.randrange(1, VOCABULARY) for _ in range(length)]
    sequences = [prompt] * len(models)
    for _ in range(2000):
        ties, following = [], []
        for reference in map(score, models, sequences):
            ties += (reference.router_margins < _ROUTER_MARGIN).nonzero().flatten().tolist()
            best = reference.logprobs[-1].topk(2)
            ties += [length - 1] if best.values[0] - best.values[1] < _TOKEN_MARGIN else []
            following.append(int(best.indices[0]))
        if ties:
            prompt[min([*ties, length - 1])] = rng.randrange(1, VOCABULARY)
            sequences = [prompt] * len(models)
        elif len(sequences[0]) == length + NEW_TOKENS:
            return sequences
        else:
            sequences = [[*one, token] for one, token in zip(sequences, following, strict=True)]
    raise AssertionError("every prompt tried has a tie")


def matches(case, answer):
    """For an answer with or without the prompt's logprobs."""
    tokens, logprobs = answer
    return tokens == case.continuation and case.reference.distance(logprobs) <= TOLERANCE


def assert_matches_peft(engine, cases, tolerance=TOLERANCE):
    """Serves `cases` together, and checks every position of the prompts and the continuations."""
    answers = engine.generate(cases)
    failures = []
    for case, (tokens, logprobs) in zip(cases, answers, strict=True):
        assert len(logprobs) == len(case.prompt) + NEW_TOKENS - 1
        distance = case.reference.distance(logprobs)
        from_base = case.base_reference.distance(logprobs)
        line = (
            f"{engine.label}, {case.adapter or 'base'}, {len(case.prompt)} tokens: "
            f"{distance:.4f} from PEFT, {from_base:.2f} from the base model"
        )
        print(line)
        moved = case.adapter is None or from_base > 10 * TOLERANCE
        if not (tokens == case.continuation and distance <= tolerance and moved):
            failures.append(f"{line}; tokens {tokens}, expected {case.continuation}")
    assert not failures, "\n".join(failures)


def assert_near_peft(engine, cases):
    """For rounded adapters: over the prompt, the error is under a twentieth of the effect."""
    for case, (_, logprobs) in zip(cases, engine.generate(cases), strict=True):
        error, effect = (
            statistics.fmean(
                (float(row[token]) - value) ** 2
                for row, entries in zip(one.logprobs[: len(case.prompt)], logprobs, strict=False)
                for token, value in entries.items()
            )
            ** 0.5
            for one in (case.reference, case.base_reference)
        )
        print(f"{case.adapter or 'base'}: RMS {error:.4f} from PEFT, {effect:.2f} from the base")
        assert error < (0.05 * effect if case.adapter else TOLERANCE)
