"""Language models as members: synonyms over 10,096 words, and two whole vocabularies.

It downloads GPT-2, DistilGPT-2 and SmolLM2-135M-Instruct from Hugging Face, and reads WordNet and
English text from where Debian's `wordnet-base` and `fortunes` put them.
"""

import argparse
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.common import describe_machine, header, row
from examples import next_words
from skens import ArithmeticCombiner, GeometricCombiner, WassersteinCombiner
from skens.costs import from_vocabularies

MODELS = {
    "GPT-2": "openai-community/gpt2",
    "SmolLM2": "HuggingFaceTB/SmolLM2-135M-Instruct",
}
N_TEXTS, N_STEPS = 40, 40


def read_fortunes(folder):
    """Return the texts in two forms: with whitespace collapsed, and unchanged."""
    files = sorted(f for f in folder.iterdir() if not f.suffix and "art" not in f.name)
    stored = [f.read_text("utf-8", "replace").split("\n%\n") for f in files]
    sayings = [saying for file in stored for saying in file if 40 <= len(saying) <= 1000]
    collapsed = [" ".join(saying.split()) for saying in sayings]
    return {"Whitespace collapsed": collapsed, "With line breaks and tabs": sayings}


def shared_steps(text, tokenizers, models):
    """Each model's probabilities and true token, wherever both tokenizers start a token."""
    codes = [
        each(text, return_offsets_mapping=True, add_special_tokens=False) for each in tokenizers
    ]
    starts = [
        {span[0]: at for at, span in reversed(list(enumerate(c.offset_mapping)))} for c in codes
    ]
    shared = sorted((starts[0].keys() & starts[1].keys()) - {0})
    proba, truth = [], []
    for model, code, token_at in zip(models, codes, starts, strict=True):
        ids, at = torch.tensor(code.input_ids), torch.tensor([token_at[start] for start in shared])
        proba.append(model(ids[None]).logits[0, at - 1].softmax(-1))
        truth.append(ids[at])
    return proba, truth


class PeakMemory:
    """Context manager that records the peak increase in resident memory, in bytes, as `grown`."""

    def __enter__(self):
        self.process, self.done, self.grown = psutil.Process(), threading.Event(), 0
        self.thread = threading.Thread(target=self.watch, args=[self.process.memory_info().rss])
        self.thread.start()
        return self

    def watch(self, start):
        while not self.done.wait(0.002):
            self.grown = max(self.grown, self.process.memory_info().rss - start)

    def __exit__(self, *_):
        self.done.set()
        self.thread.join()


def log_losses(texts, tokenizers, models, combiners):
    losses = {}
    for text in texts:
        proba, truth = shared_steps(text, tokenizers, models)
        found = {
            f"{name}, in its own tokens": pair
            for name, pair in zip(MODELS, zip(proba, truth, strict=True), strict=True)
        }
        found |= {name: (each.combine(proba), truth[0]) for name, each in combiners.items()}
        for name, (p, y) in found.items():
            losses.setdefault(name, []).append(-p.gather(1, y[:, None]).log())
    return {name: torch.cat(values).mean().item() for name, values in losses.items()}


def step_times(text, tokenizers, models, combiner):
    """The median seconds of both models' forward passes for one token, and of combining them."""
    ids = [each(text, return_tensors="pt").input_ids for each in tokenizers]
    states = [model(tokens[:, :1]) for model, tokens in zip(models, ids, strict=True)]
    forward, combining = [], []
    for at in range(1, min(N_STEPS, *(tokens.shape[1] for tokens in ids))):
        start = time.perf_counter()
        states = [
            model(tokens[:, at : at + 1], past_key_values=state.past_key_values)
            for model, tokens, state in zip(models, ids, states, strict=True)
        ]
        middle = time.perf_counter()
        combiner.combine([state.logits[0, -1].softmax(-1) for state in states])
        forward.append(middle - start)
        combining.append(time.perf_counter() - middle)
    return np.median(forward), np.median(combining)


@torch.inference_mode()
def two_vocabularies(kinds, seeds):
    tokenizers = [AutoTokenizer.from_pretrained(name) for name in MODELS.values()]
    models = [AutoModelForCausalLM.from_pretrained(n, dtype=torch.float32) for n in MODELS.values()]
    longest = max(next(iter(kinds.values())), key=len)
    proba, _ = shared_steps(longest, tokenizers, models)
    combiners = {
        "SmolLM2, mapped to GPT-2's tokens": ArithmeticCombiner(weights=[0, 1]),
        "arithmetic mean": ArithmeticCombiner(),
        "geometric mean": GeometricCombiner(),
        "barycenter": WassersteinCombiner(),
    }
    table = torch.cat(proba, dim=1)
    with PeakMemory() as memory:
        kernel = [None, from_vocabularies(tokenizers[1], tokenizers[0])]
        for combiner in combiners.values():
            combiner.set_params(kernel=kernel).fit(table[:1]).transform(table)
    forward, combining = step_times(longest, tokenizers, models, combiners["barycenter"])
    print(
        f"\nOne token: {1e3 * forward:.1f} ms in the models, {1e3 * combining:.1f} ms in the "
        f"barycenter. Building the kernel and combining {len(table)} tokens at once took "
        f"{memory.grown / 1e6:.0f} MB beyond the models and their outputs."
    )
    for kind, texts in kinds.items():
        samples = [np.random.default_rng(s).permutation(len(texts))[:N_TEXTS] for s in seeds]
        runs = [
            log_losses([texts[at] for at in sample], tokenizers, models, combiners)
            for sample in samples
        ]
        better = np.array([min(list(run.values())[:3]) for run in runs])
        header(kind, "Log loss", "Gain over the better member")
        for name in runs[0]:
            losses = np.array([run[name] for run in runs])
            row(name, *(f"{x.mean():.3f} ± {x.std():.3f}" for x in (losses, better - losses)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fortunes", type=Path, default=Path("/usr/share/games/fortunes"))
    parser.add_argument("--wordnet", type=Path, default=next_words.WORDNET)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--only", choices=["synonyms", "vocabularies"])
    options = parser.parse_args()
    describe_machine("transformers")
    if options.only != "synonyms":
        two_vocabularies(read_fortunes(options.fortunes), options.seeds)
    if options.only != "vocabularies":
        next_words.main(options.wordnet)
