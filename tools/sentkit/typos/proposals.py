"""From posts to a reviewable file of replacements for their homophone typos."""

import os
from collections.abc import Sequence
from dataclasses import astuple, dataclass, fields
from pathlib import Path

from sentkit.data.posts import read_posts_leniently
from sentkit.data.sampling import sample_texts
from sentkit.data.sources import list_sources
from sentkit.data.table import Table
from sentkit.data.writer import write_rows
from sentkit.io.destinations import check_destination
from sentkit.io.progress import logger
from sentkit.runtime.cleaner import Cleaner
from sentkit.runtime.errors import InputError, ParameterError, format_parameter
from sentkit.runtime.phrases import EMOTICON, PhraseReplacer
from sentkit.settings import PostsSource
from sentkit.typos.candidates import find_candidates
from sentkit.typos.language_model import MaskedLanguageModel
from sentkit.typos.lexicon import HAN_RUN, load_word_frequencies
from sentkit.typos.settings import TypoSettings
from sentkit.typos.verification import Typo, verify_candidates

MAX_POST_COUNT, MAX_TEXT_LENGTH = 100_000, 1000
_EXAMPLE_CONTEXT_LENGTH = 15


@dataclass(frozen=True)
class Proposal:
    """A row of the file. The field names are its columns, of which `read_replacements` uses the first two."""

    old: str
    new: str
    old_count: int
    new_count: int
    example: str


@dataclass(frozen=True)
class TypoReport:
    """The field names are the keys of `sentkit data typos --json`."""

    post_count: int
    """The distinct Chinese posts that were searched."""
    candidate_count: int
    """The phrases that the model verified."""
    changed_post_count: int
    proposals: list[Proposal]

    @property
    def replacements(self) -> dict[str, str]:
        """The proposals, as a value for the training setting `replacements`."""
        return {proposal.old: proposal.new for proposal in self.proposals}


def _read_chinese_texts(source: PostsSource, settings: TypoSettings) -> list[str]:
    """Return the distinct Chinese texts of `source`, in the form in which a model's cleaner matches phrases."""
    posts = read_posts_leniently(source, settings)
    texts = list(filter(HAN_RUN.search, dict.fromkeys(posts.texts)))
    if not texts:
        raise InputError(
            f"{posts.source} has no Chinese text, and typos are found only in Chinese. Check "
            f"{format_parameter('text_column')}. For another language, write the file of replacements yourself."
        )
    if len(texts) > MAX_POST_COUNT:
        logger.warning("Searching a random %d of the %d distinct Chinese posts.", MAX_POST_COUNT, len(texts))
    cleaner = Cleaner.from_preset("weibo")
    # A phrase is never replaced inside an emoticon.
    cleaned = (EMOTICON.sub(" ", cleaner(text[:MAX_TEXT_LENGTH])) for text in sample_texts(texts, MAX_POST_COUNT))
    return list(dict.fromkeys(cleaned))


def remove_redundant_typos(typos: Sequence[Typo]) -> list[Typo]:
    """Return `typos` without those that a shorter one already corrects, so that deleting its row rejects both."""
    replacers = {
        length: PhraseReplacer({item.phrase: word for item, word in typos if len(word) < length})
        for length in {len(typo.correction) for typo in typos}
    }
    return [typo for typo in typos if replacers[len(typo.correction)](typo.candidate.phrase) != typo.correction]


def _create_proposal(typo: Typo) -> Proposal:
    candidate, correction = typo
    text, start, _ = candidate.occurrences[0]
    example = text[max(0, start - _EXAMPLE_CONTEXT_LENGTH) : start + len(correction) + _EXAMPLE_CONTEXT_LENGTH]
    counts = len(candidate.occurrences), candidate.correction_counts[correction]
    return Proposal(candidate.phrase, correction, *counts, example.strip())


def propose_replacements(
    posts: PostsSource, output_path: Path, settings: TypoSettings | None = None, *, overwrite: bool = False
) -> TypoReport:
    """Write the homophone typos of `posts` and their corrections to `output_path`, a CSV or TSV file."""
    settings, sources = settings or TypoSettings(), list_sources(posts)
    if output_path.suffix.lower() not in (".csv", ".tsv"):
        raise ParameterError("output_path", output_path, "has an unsupported suffix. End its name in .csv or .tsv.")
    # An earlier output may have been reviewed, so it needs `overwrite` too.
    inputs = [*sources, settings.model]
    destination = check_destination("output_path", output_path, inputs, overwrite, is_earlier_output=None)
    texts = _read_chinese_texts(sources if len(sources) > 1 else sources[0], settings)
    load_word_frequencies()  # fails before the model's download if pycorrector is missing
    model = MaskedLanguageModel(os.fspath(settings.model))

    candidates = [item for item in find_candidates(texts) if len(item.occurrences) >= settings.min_count]
    if len(candidates) > settings.max_candidates:
        message = "Verifying the %d most frequent of %d candidates. Raise %s to verify more."
        logger.warning(message, settings.max_candidates, len(candidates), format_parameter("max_candidates"))
    candidates = candidates[: settings.max_candidates]
    typos = remove_redundant_typos(verify_candidates(candidates, model))
    proposals = list(map(_create_proposal, typos))

    columns, rows = [column.name for column in fields(Proposal)], [list(astuple(item)) for item in proposals]
    # The file is reviewed in a spreadsheet, and Excel decodes UTF-8 only after a byte-order mark.
    table = Table(str(output_path), columns, lambda: iter(rows), len(rows), 0, "utf-8-sig")
    with destination.write_atomically() as temporary_path:
        write_rows(temporary_path, columns, table.iter_rows, table)
    changed_texts = {occurrence.text for typo in typos for occurrence in typo.candidate.occurrences}
    return TypoReport(len(texts), len(candidates), len(changed_texts), proposals)
