"""Exact and near-duplicate detection with MinHash and locality-sensitive hashing, in about linear time."""

import hashlib
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from sentkit.io.progress import track_progress
from sentkit.runtime.markup import strip_platform_markup, strip_web_markup
from sentkit.runtime.packing import IntArray
from sentkit.runtime.tasks.labels import normalize_name

MIN_SIMILARITY = 0.6
"""The Jaccard similarity of their shingles from which two texts are near-duplicates."""

_REPOST = re.compile(r"// ?@|\brt:? ?@")
# Combining marks are not in `\w`, and they are the vowels of Thai and of the Indic scripts.
_MARKS = "".join(char for char in map(chr, range(0x300, 0x2000)) if unicodedata.category(char).startswith("M"))
_NON_WORD = re.compile(rf"[^\w{_MARKS}]+")
_MIN_ORIGINAL_LENGTH = 8
_MAX_TEXT_LENGTH = 2000
# In UTF-8, five letters or two Chinese characters: about a word in either script.
_SHINGLE_BYTES = 5
_HASH_COUNT = 64
_MULTIPLIERS = np.random.RandomState(0).randint(1 << 32, size=_HASH_COUNT, dtype=np.uint32) | np.uint32(1)
_TEXT_BATCH_SIZE = 2048
_PAIR_BATCH_SIZE = 1 << 16
# The number of following signatures in its LSH bucket with which each is compared. It bounds the time for templates.
_MAX_BUCKET_DISTANCE = 64


@dataclass(frozen=True)
class Fingerprints:
    """Hashes with one row for each post. `exact` and `content` use `hash`, which differs between processes."""

    exact: IntArray
    """Equal for texts that differ only in letter case, width or spacing."""
    content: IntArray
    """Equal also for texts that differ in links, mentions, repost markers or punctuation."""
    original: IntArray
    """A stable hash of the quoted post's content if that is at least half of a repost, and otherwise of its own."""
    minhash: IntArray

    @classmethod
    def from_texts(cls, texts: Sequence[str]) -> Self:
        """Return the fingerprints of `texts`."""
        hashes, minhash = np.empty((3, len(texts)), np.int64), np.empty((len(texts), _HASH_COUNT), np.uint16)
        for start in track_progress(range(0, len(texts), _TEXT_BATCH_SIZE), "Finding duplicates"):
            rows = slice(start, start + _TEXT_BATCH_SIZE)
            normalized = list(map(normalize_name, texts[rows]))
            contents = list(map(_extract_content, normalized))
            hashes[:2, rows] = [list(map(hash, keys)) for keys in (normalized, contents)]
            hashes[2, rows] = compute_stable_hashes(map(_extract_original, normalized, contents))
            minhash[rows] = _compute_minhash(contents)
        return cls(hashes[0], hashes[1], hashes[2], minhash)

    @classmethod
    def from_parts(cls, parts: Sequence["Fingerprints"]) -> Self:
        """Return the concatenation of `parts`."""
        return cls(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))

    def find_duplicate_clusters(self) -> IntArray:
        """Return each post's cluster id. A cluster is a connected component of the near-duplicate relation.

        The clusters do not depend on the row order. Added rows never divide one, because all pairs of an LSH bucket are
        compared, unless it has over `_MAX_BUCKET_DISTANCE` other signatures.
        """
        # An LSH band is four hashes. Similar texts agree in some band.
        bands = self.minhash.view(np.uint64)
        signature_hashes = bands @ _MULTIPLIERS[: bands.shape[1]].astype(np.uint64)
        cluster_ids = find_connected_components(self.content, self.original, signature_hashes)
        distinct_rows = np.unique(signature_hashes, return_index=True)[1]
        bands = bands[distinct_rows].T
        for band_index, band in enumerate(bands):
            # In a large bucket, the second sort key brings the most similar texts together.
            order = np.lexsort((bands[band_index - 1], band))
            if len(edges := self._find_similar_clusters(distinct_rows[order], band[order], cluster_ids)):
                cluster_ids = _label_components(len(cluster_ids), *edges.T)[cluster_ids]
        return cluster_ids

    def _find_similar_clusters(self, rows: IntArray, buckets: IntArray, cluster_ids: IntArray) -> IntArray:
        """Return [edges, 2] ids of clusters with similar posts in one bucket. `rows` are sorted by their `buckets`."""
        edges, indices, sorted_cluster_ids = [np.empty((0, 2), int)], np.arange(len(rows)), cluster_ids[rows]
        for distance in range(1, _MAX_BUCKET_DISTANCE + 1):
            indices = indices[indices < len(rows) - distance]
            if not len(indices := indices[buckets[indices] == buckets[indices + distance]]):
                break
            candidates = indices[sorted_cluster_ids[indices] != sorted_cluster_ids[indices + distance]]
            for start in range(0, len(candidates), _PAIR_BATCH_SIZE):
                pairs = rows[candidates[start : start + _PAIR_BATCH_SIZE, None] + [0, distance]]
                equal_counts = (self.minhash[pairs[:, 0]] == self.minhash[pairs[:, 1]]).sum(axis=1, dtype=np.uint8)
                edges.append(cluster_ids[pairs[equal_counts >= MIN_SIMILARITY * _HASH_COUNT]])
        return np.concatenate(edges)


def compute_stable_hashes(texts: Iterable[str]) -> IntArray:
    """Return a 64-bit hash of each of `texts` that is the same in every process and on every platform."""
    digests = (hashlib.blake2b(text.encode("utf-8", "replace"), digest_size=8).digest() for text in texts)
    return np.frombuffer(b"".join(digests), "<i8")


def find_connected_components(*keys: IntArray) -> IntArray:
    """Return each row's component id, where two rows are connected if they have an equal value in one of `keys`."""
    row_count, representatives = len(keys[0]), []
    for key in keys:
        _, first_indices, inverse = np.unique(key, return_index=True, return_inverse=True)
        representatives.append(first_indices[inverse])
    return _label_components(row_count, np.tile(np.arange(row_count), len(keys)), np.concatenate(representatives))


def _label_components(node_count: int, sources: IntArray, targets: IntArray) -> IntArray:
    """Return component ids in the order of first occurrence, so that a split does not depend on the hash seed."""
    graph = coo_array((np.ones(len(sources), bool), (sources, targets)), shape=(node_count, node_count))
    return np.asarray(connected_components(graph, directed=False)[1])


def _extract_content(text: str) -> str:
    """Return the normalised `text` without markup, punctuation and whitespace."""
    # `text` is case-folded, so "rt @" is rewritten as Weibo's repost marker.
    content = strip_platform_markup(strip_web_markup(_REPOST.sub(" //@", text) if "@" in text else text), "weibo")
    if "@" in content:
        content = strip_platform_markup(content.replace("//@", " @"), "twitter")
    # A post without words keeps its emoji, or else its markup. Otherwise all such posts would be equal.
    return _NON_WORD.sub("", content).replace("_", "") or "".join(content.split()) or text


def _extract_original(text: str, content: str) -> str:
    """Return the content of the post that `text` reposts, or `content` if there is none or it is too short."""
    if "@" not in text or len(chain := _REPOST.split(text)) == 1:
        return content
    original = _extract_content(f"//@{chain[-1]}")
    return original if len(original) >= max(_MIN_ORIGINAL_LENGTH, len(content) / 2) else content


def _compute_minhash(texts: list[str]) -> IntArray:
    """Return [texts, hashes] signatures. The fraction of equal columns estimates two texts' Jaccard similarity."""
    # Without padding, no shingle has the last byte of a final multi-byte character, and "好吃" would equal "好吗".
    padded = (text[:_MAX_TEXT_LENGTH] + ("" if text[-1:].isascii() else "\0\0") for text in texts)
    encoded = [text.encode("utf-8", "replace").ljust(_SHINGLE_BYTES, b"\0") for text in padded]
    end_offsets = np.cumsum(list(map(len, encoded)))
    buffer = b"".join(encoded) + bytes(8)
    windows: NDArray[np.uint64] = np.ndarray(end_offsets[-1], "<u8", buffer, strides=(1,))
    # A shingle starts at a character boundary, and ends within its text.
    is_start = np.frombuffer(buffer, np.uint8, end_offsets[-1]) & 0xC0 != 0x80
    is_start[end_offsets[:, None] - np.arange(1, _SHINGLE_BYTES)] = False
    shingle_offsets = np.flatnonzero(is_start)
    shingles: NDArray[np.uint64] = windows[shingle_offsets] & np.uint64((1 << 8 * _SHINGLE_BYTES) - 1)
    for _ in range(2):
        shingles *= np.uint64(0x9E3779B97F4A7C15)
        shingles ^= shingles >> np.uint64(32)
    hashes, first_indices = shingles.astype(np.uint32), np.searchsorted(shingle_offsets, [0, *end_offsets[:-1]])
    minima = [np.minimum.reduceat(hashes * multiplier, first_indices) for multiplier in _MULTIPLIERS]
    return np.array(minima).T.astype(np.uint16)
