"""
Next words
==========

GPT-2 and DistilGPT-2 predict the next word from a vocabulary of 10,096. Their arithmetic and
geometric means concentrate on the top word. Given a cost between words, the barycenter spreads
probability to its synonyms, and ``reg`` controls how much.

.. image:: /next_words.png
   :alt: The most probable next words under the arithmetic mean and two barycenters

This example downloads both models (900 MB) and needs the ``text`` extra, so it is not run when the
manual is built. To run it and draw this picture, use ``./run models --picture doc/next_words.png``.
It reads synonyms from WordNet's ``data.*`` files in the directory ``--wordnet``, which defaults to
that of Debian's ``wordnet-base`` package.
"""

# sphinx_gallery_thumbnail_path = "next_words.png"
import argparse
import re
from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from skens import ArithmeticCombiner, GeometricCombiner, WassersteinCombiner
from skens.costs import from_embeddings, from_graph

WORDNET = Path("/usr/share/wordnet")
MODELS = {"GPT-2": "openai-community/gpt2", "DistilGPT-2": "distilbert/distilgpt2"}
N_WORDS = 10_096
WORD = re.compile(r"Ġ[A-Za-z]+|[.,]|'[st]")
PROMPT = "He left the office, crossed the parking lot and got into his"


class Members:
    """Both language models, restricted to the most common words and punctuation marks."""

    def __init__(self):
        self.tokenizer = AutoTokenizer.from_pretrained(MODELS["GPT-2"])
        self.models = [AutoModelForCausalLM.from_pretrained(name) for name in MODELS.values()]
        tokens = self.tokenizer.convert_ids_to_tokens(list(range(len(self.tokenizer))))
        whole = [index for index, token in enumerate(tokens) if WORD.fullmatch(token)]
        # Sort the words, to match the order of a combiner's classes_.
        self.ids = torch.tensor(sorted(whole[:N_WORDS], key=lambda i: tokens[i].lstrip("Ġ")))
        self.words = [tokens[index].lstrip("Ġ") for index in self.ids]

    def __call__(self, texts):
        """Map token ids (n_texts, length) to each model's probabilities (n_texts, n_words)."""
        outputs = (model(texts, logits_to_keep=1).logits[:, -1] for model in self.models)
        return [logits[:, self.ids].softmax(-1) for logits in outputs]


def synsets(folder):
    """WordNet's groups of synonyms (Miller, 1995)."""
    for part in ("noun", "verb", "adj", "adv"):
        for line in (folder / f"data.{part}").read_text("utf-8").splitlines():
            if not line.startswith(" "):
                _, _, _, count, *rest = line.split()
                yield [word.partition("(")[0] for word in rest[: 2 * int(count, 16) : 2]]


def beam_search(members, combiner, text, n_words=12, width=4):
    scores = torch.zeros(1)
    for _ in range(n_words):
        extended = scores[:, None] + combiner.combine(members(text)).log()
        scores, best = extended.ravel().topk(width)
        text = torch.cat([text[best // N_WORDS], members.ids[best % N_WORDS, None]], dim=1)
    return text[0]


def sample(members, combiner, text, n_words=12, top=15, seed=0):
    generator = torch.Generator().manual_seed(seed)
    for _ in range(n_words):
        proba, words = combiner.combine(members(text)).topk(top)
        word = words.gather(1, torch.multinomial(proba, 1, generator=generator))
        text = torch.cat([text, members.ids[word]], dim=1)
    return text[0]


def top_words(proba, words):
    values, indices = proba[0].topk(15)
    return [f"{words[index]} {value:.1%}" for value, index in zip(values, indices, strict=True)]


def draw(columns, words):
    figure, axes = plt.subplots(1, len(columns), figsize=(8, 4), sharex=True, layout="constrained")
    for ax, (title, proba) in zip(axes, columns.items(), strict=True):
        values, indices = proba[0].topk(10)
        bars = ax.barh([words[index] for index in indices], values.tolist())
        ax.bar_label(bars, fmt="{:.1%}", padding=2, fontsize="small")
        ax.set(xlim=(0, 0.9), xticks=[], ylim=(9.6, -0.6))
        ax.set_title(title, fontsize="medium")
    figure.suptitle(f"{PROMPT} ...")
    return figure


@torch.inference_mode()
def main(wordnet=WORDNET):
    members = Members()
    prompt = members.tokenizer(PROMPT, return_tensors="pt").input_ids
    proba = members(prompt)
    table = torch.cat(proba, dim=1)

    vectors = members.models[0].get_input_embeddings().weight[members.ids]
    costs = {"embeddings": (from_embeddings(vectors - vectors.mean(0), members.words), 0.2)}
    if wordnet.is_dir():
        costs["WordNet"] = from_graph(synsets(wordnet), members.words), 0.75
    else:
        print(f"{wordnet} does not exist, so the WordNet cost is skipped.")

    combiners = {"arithmetic": ArithmeticCombiner(), "geometric": GeometricCombiner()}
    combiners |= {name: WassersteinCombiner(cost=c, reg=reg) for name, (c, reg) in costs.items()}
    columns = dict(zip(MODELS, proba, strict=True))
    columns |= {name: combiner.fit_transform(table) for name, combiner in combiners.items()}
    print(f"\n{PROMPT} ...")
    print(pd.DataFrame({n: top_words(p, members.words) for n, p in columns.items()}).to_string())

    for name, (cost, reg) in costs.items():
        print(f"\nWith the cost from {name}:")
        for value in (reg / 4, reg / 2, reg, 2 * reg):
            p = WassersteinCombiner(cost=cost, reg=value).fit_transform(table)
            print(f"  reg={value:.3g}: entropy {torch.special.entr(p).sum():.2f} nats")
        plan = combiners[name].transport_plans(table, top=5)[0]
        print("  GPT-2's largest flows:", plan.round(3), sep="\n")
        combiner = WassersteinCombiner(cost=cost, reg=reg / 2).fit(table)
        for decode in (beam_search, sample):
            words = decode(members, combiner, prompt)[prompt.shape[1] :]
            print(f"  {decode.__name__}, reg={reg / 2:.3g}: ...{members.tokenizer.decode(words)}")

    shown = {"Arithmetic mean": columns["arithmetic"]}
    return draw(shown | {f"Barycenter, {name}": columns[name] for name in costs}, members.words)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--wordnet", type=Path, default=WORDNET, help="WordNet's folder")
    parser.add_argument("--picture", type=Path, help="where to save the plot")
    options = parser.parse_args()
    figure = main(options.wordnet)
    if options.picture:
        figure.savefig(options.picture, dpi=150)
    plt.show()
