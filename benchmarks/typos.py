"""What the replacements of `sentkit data typos` gain on posts with typos, and cost on the others.

python benchmarks/typos.py DATA OUT [--model DIRECTORY]... [--only real|planted]

DATA has smp2020/. Each model is trained on SMP2020 without replacements, and has an engine. It is not retrained: the
same engine scores the tokens of its cleaner with and without the replacements. Files already in OUT are reused.
"""

import random
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated

import numpy as np
import rjieba
import typer
from pypinyin import lazy_pinyin

import sentkit
from sentkit.data.posts import Posts, read_posts
from sentkit.data.settings import ReadOptions
from sentkit.evaluation.bootstrap import macro_f1_difference, macro_f1_interval
from sentkit.runtime.cleaner import Cleaner
from sentkit.runtime.engine import load_engine
from sentkit.runtime.model_directory import TOKENIZER, ModelDirectory
from sentkit.runtime.packing import IntArray, PackedBatch
from sentkit.runtime.tokenizer import Tokenizer
from sentkit.serving.selection import select_engine
from sentkit.training.word_lists import read_replacements
from sentkit.typos.lexicon import HAN_RUN

MISSPELT_WORD_COUNT = 300
PLANTED_TRAIN_POST_COUNT, PLANTED_TRAIN_RATE = 6000, 0.1
PLANTED_TEST_POST_COUNT, MAX_TYPOS_PER_POST = 2000, 3


class Classifier:
    """A model's engine, behind its own cleaner with any replacements. Equal token ids are scored once."""

    def __init__(self, path: Path) -> None:
        self._directory = ModelDirectory(path)
        if (engine := select_engine(self._directory, None)) is None:
            raise typer.BadParameter(f"{path} has no engine. Run `sentkit build-engine`.")
        self._runner = load_engine(self._directory, engine, Tokenizer.from_directory(self._directory))
        self._label_ids: dict[tuple[int, ...], int] = {}
        self.labels = list(self._directory.manifest.heads[0].labels)

    def predict_label_ids(self, texts: Sequence[str], replacements: Mapping[str, str]) -> IntArray:
        """Return the label id of each of `texts`, with `replacements` in the cleaner."""
        settings = self._directory.manifest.text
        cleaner = Cleaner.model_validate(settings.cleaner.model_dump() | {"replacements": replacements})
        definition = self._directory.require_file(TOKENIZER).read_text("utf-8")
        tokens = Tokenizer(definition, settings.model_copy(update={"cleaner": cleaner}))(texts)
        keys = [tuple(tokens[index : index + 1].flatten_ids()) for index in range(len(texts))]
        if new_keys := [key for key in dict.fromkeys(keys) if key not in self._label_ids]:
            logits = self._runner.compute_logits(PackedBatch.from_sequences(list(map(list, new_keys))))
            self._label_ids.update(zip(new_keys, logits.argmax(1).tolist(), strict=True))
        return np.array([self._label_ids[key] for key in keys])


def draw_misspellings(texts: Sequence[str], rng: random.Random) -> dict[str, str]:
    """Return a misspelling of each frequent word: one character becomes a homophone, drawn by its frequency."""
    word_counts = Counter(word for text in texts for word in rjieba.cut(text) if HAN_RUN.fullmatch(word))
    character_counts = Counter("".join(word_counts.elements()))
    characters_by_syllable = defaultdict(list)
    for character in character_counts:
        characters_by_syllable[lazy_pinyin(character)[0]].append(character)
    misspellings = {}
    for word in [word for word, _ in word_counts.most_common() if len(word) > 1][:MISSPELT_WORD_COUNT]:
        index = rng.randrange(len(word))
        if homophones := [item for item in characters_by_syllable[lazy_pinyin(word)[index]] if item != word[index]]:
            (character,) = rng.choices(homophones, [character_counts[item] for item in homophones])
            misspellings[word] = word[:index] + character + word[index + 1 :]
    return misspellings


def plant_typos(text: str, misspellings: Mapping[str, str], rate: float, rng: random.Random) -> str:
    """Return `text` with each word of `misspellings` misspelt at `rate`, up to MAX_TYPOS_PER_POST of them."""
    words = rjieba.cut(text)
    indices = [index for index, word in enumerate(words) if word in misspellings and rng.random() < rate]
    for index in rng.sample(indices, min(len(indices), MAX_TYPOS_PER_POST)):
        words[index] = misspellings[words[index]]
    return "".join(words)


def load_replacements(texts: Sequence[str], path: Path) -> dict[str, str]:
    """Return the replacements in `path`, which is first proposed from `texts` if it does not exist."""
    if not path.exists():
        report = sentkit.propose_replacements([{"text": text} for text in texts], path)
        print(f"{path.name}: {report.post_count} posts, {report.candidate_count} candidates")
    return read_replacements(path)


def find_changed_rows(texts: Sequence[str], replacements: Mapping[str, str]) -> list[int]:
    """Return the indices of those `texts` that `replacements` changes."""
    before, after = Cleaner.from_preset("weibo"), Cleaner.from_preset("weibo", replacements=replacements)
    return [row for row, text in enumerate(texts) if before(text) != after(text)]


def print_row(name: str, posts: Posts, classifier: Classifier, replacements: Mapping[str, str]) -> None:
    """Print the macro-F1 on `posts` without and with `replacements`, and the paired difference."""
    y_true = np.array([classifier.labels.index(label) for label in posts.labels["label"]])
    before, after = (classifier.predict_label_ids(posts.texts, mapping) for mapping in ({}, replacements))
    difference = macro_f1_difference(y_true, after, before)
    low, high = difference.get_bounds(100)
    cells = [name, len(posts), len(find_changed_rows(posts.texts, replacements))]
    cells += [f"{macro_f1_interval(y_true, label_ids).value:.4f}" for label_ids in (before, after)]
    cells += [f"{100 * difference.value:+.2f} ({low:+.2f} to {high:+.2f})"]
    cells += [np.sum((before != y_true) & (after == y_true)), np.sum((before == y_true) & (after != y_true))]
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def run_benchmark(
    data_directory: Path,
    output_directory: Path,
    model_paths: Annotated[list[Path] | None, typer.Option("--model")] = None,
    only: Annotated[str | None, typer.Option(metavar="real|planted")] = None,
) -> None:
    """Print one table for each model."""
    output_directory.mkdir(parents=True, exist_ok=True)
    paths = [data_directory / f"smp2020/usual_{split}.jsonl" for split in ("train", "valid", "test")]
    train_texts, test_posts = read_posts(paths[:2], ReadOptions()).texts, read_posts(paths[2], ReadOptions())
    cases = []
    if only != "planted":
        replacements = load_replacements(train_texts, output_directory / "real.csv")
        print(f"real.csv: {len(replacements)} replacements")
        changed_posts = test_posts.select_rows(find_changed_rows(test_posts.texts, replacements))
        cases += [("real, changed posts", changed_posts, replacements), ("real, all posts", test_posts, replacements)]
    if only != "real":
        rng = random.Random(0)
        misspellings = draw_misspellings(train_texts, rng)
        sample = rng.sample(train_texts, PLANTED_TRAIN_POST_COUNT)
        planted_texts = [plant_typos(text, misspellings, PLANTED_TRAIN_RATE, rng) for text in sample]
        replacements = load_replacements(planted_texts, output_directory / "planted.csv")
        corrections = {typo: word for word, typo in misspellings.items()}
        recovered_count = len(corrections.items() & replacements.items())
        print(f"planted.csv: {len(replacements)} replacements, {recovered_count} of {len(corrections)} planted ones")
        texts = [plant_typos(text, misspellings, 1, rng) for text in test_posts.texts]
        rows = [row for row, text in enumerate(texts) if text != test_posts.texts[row]][:PLANTED_TEST_POST_COUNT]
        planted_posts = Posts("planted", texts, test_posts.labels).select_rows(rows)
        cases += [
            ("planted", planted_posts, replacements),
            ("planted, the same posts before planting", test_posts.select_rows(rows), replacements),
            ("planted, all posts before planting", test_posts, replacements),
        ]
    for model_path in model_paths or ():
        print(f"\n{model_path.name}\n| Case | Posts | Changed | Without | With | Points (95%) | Fixed | Broken |")
        classifier = Classifier(model_path)
        for name, posts, replacements in cases:
            print_row(name, posts, classifier, replacements)


if __name__ == "__main__":
    typer.run(run_benchmark)
