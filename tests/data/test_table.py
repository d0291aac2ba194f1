import bz2
import csv
import gzip
import io
import json
import lzma
import re
import tarfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sentkit.data import delimited, formats
from sentkit.data.compression import zstd
from sentkit.data.formats import MAX_BYTES_IN_MEMORY
from sentkit.data.posts import read_posts
from sentkit.data.settings import ReadOptions
from sentkit.data.sources import open_table
from sentkit.data.table import EmptyTableError
from sentkit.data.writer import write_rows
from sentkit.runtime.errors import InputError

ROWS = [["好吃，下次还来; 真的", "positive"], ['他说: "太慢了",\n等了两个小时', "negative"], ["NA", "negative"]]
RECORDS = [{"text": text, "label": label} for text, label in ROWS]


def format_csv(rows, **dialect):
    file = io.StringIO()
    csv.writer(file, **dialect).writerows(rows)
    return file.getvalue()


PLAIN_CSV = format_csv([["text", "label"], *ROWS])
VARIANTS = {
    "clean.csv": PLAIN_CSV.encode(),
    "bom.csv": PLAIN_CSV.encode("utf-8-sig"),
    "chinese-excel.csv": format_csv([["文本", "情绪标签"], *ROWS]).encode("gbk"),
    "excel-unicode.txt": format_csv([["text", "label"], *ROWS], delimiter="\t").encode("utf-16"),
    "semicolons.csv": format_csv([[" Text ", "LABEL"], *ROWS], delimiter=";").encode(),
    "title.CSV": f"Review\r\n\r\nExported on Monday,\r\n{PLAIN_CSV}".encode(),
    "empty-rows.csv": format_csv([[], ["text", "label"], ["", ""], *ROWS, [], [" "]]).encode(),
    "spaced.csv": "".join(
        f'"{text.replace(chr(34), 2 * chr(34))}", {label}\n' for text, label in [["text", "label"], *ROWS]
    ).encode(),
    "markdown.csv": f"```csv\r\n{PLAIN_CSV}```\r\n".encode(),
    "really-csv.xlsx": f"Export\r\n{PLAIN_CSV}".encode(),
    "lines.jsonl": "\n\n".join(map(json.dumps, RECORDS)).encode(),
    "array.txt": json.dumps(RECORDS, indent=2, ensure_ascii=False).encode(),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_open_table_reads_each_variant_like_the_plain_csv(tmp_path, name):
    (tmp_path / name).write_bytes(VARIANTS[name])
    table = open_table(tmp_path / name)
    assert (list(table.iter_rows()), table.text_column_index) == (ROWS, 0)


@pytest.mark.parametrize(("name", "header"), [("posts.txt", ""), ("posts.csv", "text\n")])
def test_single_column_file_keeps_its_commas(tmp_path, name, header):
    (tmp_path / name).write_text(f"{header}slow, but fine\n\n[泪] post, again\u2028and on\n", encoding="utf-8")
    assert list(open_table(tmp_path / name).iter_texts()) == ["slow, but fine", "[泪] post, again\u2028and on"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"id,kind,body\n1,post,hello\n", r'text_column="text" is not in .*a.csv \(columns: id, kind, body\)'),
        ("a.csv", b"0,1\nfine,1\nslow,0\n", r"columns: 0, 1\). Set text_column to one of these.$"),
        ("a.csv", b"tweet,content\na,b\n", r"several columns of .*a.csv \(tweet, content\)"),
        ("a.csv", b"text,label\nfine,pos\nslow, but fine,pos\n", "line 3: 3 cells under 2"),
        ("a.csv", b'text,label\nfine,pos\n"never closed,pos\nmore,neg\n', "line 3: a double quote"),
        ("a.parquet", b"PAR1 cut short", "truncated or corrupt Parquet file"),
        ("a.jsonl", b'{"text": "a"}\n{"text": oops}\n', "line 2: not valid JSON"),
        ("a.json", b"[1, 2]", "JSON objects"),
        ("a.xlsx", b"PK\x03\x04", "cannot be read as a workbook"),
        ("a.xls", b"\xd0\xcf\x11\xe0 cut short", "cannot be read as a workbook"),
        ("a.xls", b"<html><table><tr><td>text</td></tr>\n</table></html>", "is HTML or XML"),
        ("a.csv.gz", gzip.compress(b"text\nfine\n", mtime=0)[:-9], "truncated or corrupt"),
        ("a.csv.bz2", bz2.compress(b"text\nfine\n")[:-9], "truncated or corrupt"),
        ("a.csv.xz", lzma.compress(b"text\nfine\n")[:-20], "truncated or corrupt"),
        ("a.csv.zst", zstd.compress(b"text\nfine\n")[:-3], "truncated or corrupt"),
        ("a.parquet.gz", gzip.compress(b"PAR1", mtime=0), "Decompress it"),
        ("a.tgz", gzip.compress(tarfile.TarInfo("a.csv").tobuf(), mtime=0), "tar archive"),
        ("a.txt", "fine\nslow\n".encode("utf-16-le"), 'NUL bytes.*encoding="utf-16-le"'),
        ("a.txt", b"fine\t1\nslow\t0\nno label\nlate\t0\n", "line 3: expected text, label"),
        ("a.txt", b"text_a\tlabel\nfine\t1\nslow\t0\n", r"columns: text_a, label\). Set text_column to one of these.$"),
        ("a.txt", b"body\tmood\n" + b"fine\tjoy\nslow\tanger\n" * 3, "columns: body, mood"),
        ("a.txt", "好\n时间：1\n转发：2\n来源：网\n\n差\n时间：3\n转发：0\n来源：网\n".encode(), "crawler's CSV"),
        ("a.tsv", b'text\tlabel\n"a\nb"\t1\n"c ""d"""\t0\n"truncated\n', "line 5: a double quote"),
        ("a.csv", b"Title\n\ntext,label\nok,1\na,b,c\n", "line 5: 3 cells"),
    ],
)
def test_open_table_rejects_an_invalid_file_with_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        open_table(tmp_path / name)


def test_open_table_rejects_an_oversized_json_array(tmp_path):
    with (tmp_path / "big.json").open("wb") as file:
        file.write(b'[{"text": "a"},')
        file.truncate(MAX_BYTES_IN_MEMORY + 1)
    with pytest.raises(InputError, match="over the limit"):
        open_table(tmp_path / "big.json", encoding="utf-8")


@given(
    st.lists(st.text().map("x{}".format), min_size=1, max_size=5),
    st.sampled_from([".csv", ".tsv", ".jsonl", ".parquet"]),
)
def test_write_rows_round_trips_any_text(tmp_path_factory, texts, suffix):
    path = tmp_path_factory.getbasetemp() / f"round-trip{suffix}"
    write_rows(path, ["text", "n"], lambda: ([text, "1"] for text in texts))
    assert list(open_table(path, encoding="utf-8").iter_texts()) == texts


def test_write_rows_escapes_only_formulas(tmp_path):
    formulas, literals = ["=1+1", "+cmd|x!A1", "-2+3", "@SUM(A1)", "\t=A1"], ["-1", "+0.5", "@united thanks", "a=b"]
    write_rows(tmp_path / "output.csv", ["text", "n"], lambda: ([text, 1] for text in formulas + literals))
    cells = [line.rpartition(",")[0] for line in (tmp_path / "output.csv").read_text().splitlines()[1:]]
    assert cells == [f"'{text}" for text in formulas] + literals


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def read_pairs(path, **options):
    """Return each post of `path` as its text and its label."""
    posts = read_posts(path, ReadOptions(**options))
    return list(zip(posts.texts, *posts.labels.values(), strict=True))


SIMPLIFIED = ["这部电影的结局让人十分感动", "排队排了半天结果已经卖完了", "服务员态度很好而且上菜很快"]
TRADITIONAL = ["這部電影的結局讓人十分感動", "排隊排了半天結果已經賣完了", "服務員態度很好而且上菜很快"]
WESTERN = ["the café wasn’t open", "paid £5 for crème brûlée", "so slow…"]
TEXTS_BY_ENCODING = {
    **dict.fromkeys(("utf-8", "utf-8-sig", "utf-16", "utf-32", "gb18030"), (*SIMPLIFIED, "今天的天气真是太好了😀")),
    "gbk": SIMPLIFIED,
    "cp950": TRADITIONAL,
    "cp1252": WESTERN,
    "cp932": ["店員の対応が丁寧で料理も最高でした", "配達が遅くてがっかりしました"],
    "cp949": ["배송이 너무 늦어서 실망했어요", "정말 맛있고 친절한 가게입니다"],
    "cp1251": ["очень вкусно и быстро", "доставка опоздала на час"],
}
COMPRESSORS = {"": bytes, ".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress, ".zst": zstd.compress}
MULTILINE_FORMATS = {
    "table.csv": lambda rows: format_csv([["text", "label"], *rows]),
    "semicolons.csv": lambda rows: format_csv([["text", "label"], *rows], delimiter=";", quoting=csv.QUOTE_ALL),
    "quoted.tsv": lambda rows: format_csv([["text", "label"], *rows], delimiter="\t"),
    "lines.jsonl": lambda rows: "\n".join(json.dumps({"text": t, "label": n}, ensure_ascii=False) for t, n in rows),
    "array.json": lambda rows: json.dumps([{"text": t, "label": n} for t, n in rows], ensure_ascii=False, indent=1),
}
LINE_TEMPLATES = {
    "plain.txt": "{text}\n",
    "text-label.txt": "{text}\t{label}\r\n",
    "label-text.txt": "{label}\t{text}\n",
    "id-label-text.txt": "{index},{label},{text}\n",
    "fasttext.txt": "__label__{label} {text}\n",
    "unquoted.tsv": "{text}\t{label}\n",
}


@pytest.mark.parametrize("name", [*MULTILINE_FORMATS, *LINE_TEMPLATES])
@settings(max_examples=25)
@given(data=st.data())
def test_open_table_reads_back_random_posts_in_any_encoding_and_compression(tmp_path_factory, name, data):
    encoding, suffix = (data.draw(st.sampled_from(list(choices))) for choices in (TEXTS_BY_ENCODING, COMPRESSORS))
    phrases = st.sampled_from(TEXTS_BY_ENCODING[encoding])
    infixes = st.text(" ,;|\"'\\#a1\r" + ("\n" if name in MULTILINE_FORMATS else ""), max_size=6)
    texts = data.draw(st.lists(st.builds("{} {} {}".format, phrases, infixes, phrases), min_size=2, max_size=6))
    rows = [(text, str(index % 2)) for index, text in enumerate(texts)]
    if name in MULTILINE_FORMATS:
        content = MULTILINE_FORMATS[name](rows)
    else:
        lines = [LINE_TEMPLATES[name].format(index=100 + i, text=t, label=n) for i, (t, n) in enumerate(rows)]
        content = "".join(["text\tlabel\n", *lines] if name == "unquoted.tsv" else lines)
    path = write_file(tmp_path_factory.getbasetemp() / f"{name}{suffix}", COMPRESSORS[suffix](content.encode(encoding)))
    assert list(open_table(path).iter_texts()) == texts
    assert name == "plain.txt" or read_pairs(path) == rows


@pytest.mark.parametrize("encoding", [None, "gbk"])
def test_open_table_decodes_the_gbk_euro_sign(tmp_path, encoding):
    content = "\n".join(SIMPLIFIED).encode("gbk") + b" \x8020 \x805\n"
    texts = list(open_table(write_file(tmp_path / "a.txt", content), encoding=encoding).iter_texts())
    assert texts == [*SIMPLIFIED[:2], f"{SIMPLIFIED[2]} €20 €5"]


@pytest.mark.parametrize(("text", "encoding"), [("only £5", "cp1252"), ("给力", "gbk"), ("好", "gbk")])
def test_open_table_detects_the_encoding_of_a_short_text(tmp_path, text, encoding):
    assert list(open_table(write_file(tmp_path / "a.txt", f"{text}\n".encode(encoding))).iter_texts()) == [text]


def test_open_table_detects_the_encoding_after_an_ascii_prefix(tmp_path):
    content = ("ascii " * 1000 + "\n") * 600 + "\n".join(SIMPLIFIED)
    assert list(open_table(write_file(tmp_path / "a.txt", content.encode("gbk"))).iter_texts())[600:] == SIMPLIFIED


@pytest.mark.parametrize(
    ("texts", "encoding"), [(SIMPLIFIED * 2, "utf-8"), (["fine 😀", *"abcde"], "utf-8"), (SIMPLIFIED * 2, "gb18030")]
)
@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_open_table_names_the_line_and_encoding_of_a_stray_byte(tmp_path, texts, encoding, suffix):
    lines = [text.encode(encoding) for text in ["text", *texts]]
    lines[3] += b"caf\xe9 "
    with pytest.raises(InputError, match=f"line 4: not valid {encoding.upper()}"):
        open_table(write_file(tmp_path / f"a.csv{suffix}", COMPRESSORS[suffix](b"\n".join(lines))))


def test_memory_limit_applies_to_the_decompressed_size(tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "MAX_BYTES_IN_MEMORY", 1000)
    path = write_file(tmp_path / "a.csv.gz", gzip.compress(b"text\n" + b"fine\n" * 200, mtime=0))
    assert open_table(path).row_count == 200
    with pytest.raises(InputError, match="over the limit"):
        open_table(path, in_memory=True)


@pytest.mark.parametrize(
    "texts",
    [
        ["well, fine", "no, thanks", "well, maybe", "no, never"],
        ["1,000 people came", "2,500 left early", "1,200 stayed"],
        ["late\tagain", "fine", "rated it\t5", "slow"],
        ["Comment, like and share", "slow, but fine", "good, cheap"],
        ['"quoted" post', '"unclosed', "carriage\rreturn", 'closed"'],
        ["RT: fine", "RT: slow", "Update: late", "why __label__x"],
        ["好吃,便宜", "太慢,差评", "不错,推荐", "一般,还行"],
    ],
)
def test_plain_file_stays_one_post_per_line(tmp_path, texts):
    table = open_table(write_file(tmp_path / "a.txt", "\n".join(texts) + "\n"))
    assert (table.columns, list(table.iter_texts())) == (["text"], texts)


@pytest.mark.parametrize(
    "template",
    [
        "{1};{0}\n",
        '"{0}","{1}"\n',
        "{0};{1}\n",
        "7{2}\t{0}\t{1}\n",
        "{0}\t__label__{1}\n",
        "__label__{1} , {0}\n",
        "{0}\t{1}\r",
    ],
)
def test_text_file_with_word_labels_is_read_as_columns(tmp_path, template):
    rows = [("fine; really", "joy"), ("slow, late", "anger"), ("good", "joy"), ("bad", "anger")]
    content = "".join(template.format(*row, index) for index, row in enumerate(rows))
    assert read_pairs(write_file(tmp_path / "a.txt", content)) == rows


@pytest.mark.parametrize(
    ("content", "texts"),
    [
        ('"so good\t1\nslow\t0\non time"\t0\n', ['"so good', "slow", 'on time"']),
        ('"so good\t1\nslow\t0\n', ['"so good', "slow"]),
        ('"fast" they said\t0\n"fine"\t1\n', ['"fast" they said', '"fine"']),
        ('"fine"\t1\nslow\t0\n', ['"fine"', "slow"]),
        ('"so\ngood"\t1\nslow\t0\n', ["so\ngood", "slow"]),
        ('"""fast"" they said"\t0\n"a\tb"\t1\n', ['"fast" they said', "a\tb"]),
        ('"slow, but fine"\t1\nslow\t0\n', ["slow, but fine", "slow"]),
        ("so\rgood\t1\r\nslow\t0\r\n", ["so\rgood", "slow"]),
    ],
)
def test_tsv_quotes_are_literal_unless_the_file_is_quoted(tmp_path, content, texts):
    assert list(open_table(write_file(tmp_path / "a.tsv", f"text\tlabel\n{content}")).iter_texts()) == texts


@pytest.mark.parametrize(
    ("name", "template", "label_column"),
    [
        ("a.csv", '{1},"{0}"\n', "1"),
        ("a.csv", '"{1}","2","2024-01-0{2}","web","{0}"\n', "1"),
        ("a.tsv", "{0}\t{1}\n", "2"),
        ("a.txt", "u{2}\t{0}\t2024-01-0{2}\t{1}\n", "4"),
    ],
)
def test_advice_for_a_headerless_file_reads_every_row(tmp_path, name, template, label_column):
    rows = [("slow, but fine", "2"), ("late again", "0"), ("very good", "2"), ("never again", "0")]
    path = write_file(tmp_path / name, "".join(template.format(*row, index) for index, row in enumerate(rows, 1)))
    with pytest.raises(InputError, match="looks like data") as error:
        open_table(path)
    number = re.search(r'such as text_column="(\d)"', str(error.value))[1]
    assert read_pairs(path, text_column=number, label_columns=[label_column]) == rows


@pytest.mark.parametrize(
    ("content", "number"),
    [
        ("label,body\n1,fine\n0,slow\n", "2"),
        ("0,1\n1,fine\n0,slow\n", "1"),
        ("post,fine\npost,slow\n", "2"),
        ("id,body\n7,fine\n8,slow\n", "2"),
        ("id,2024\n7,fine\n8,slow\n", "2024"),
        ("fine\nslow\n", "1"),
    ],
)
def test_column_number_skips_only_a_recognised_header(tmp_path, content, number):
    assert list(open_table(write_file(tmp_path / "a.csv", content), number).iter_texts()) == ["fine", "slow"]


@pytest.mark.parametrize("content", ["", "\n", "text,label\n", "\ufefftext\r\n\r\n"])
def test_file_with_no_rows_raises_empty_table_error(tmp_path, content):
    with pytest.raises(EmptyTableError, match="no rows"):
        open_table(write_file(tmp_path / "a.csv", content))


@pytest.mark.parametrize(
    "files",
    [
        {
            "neg.txt": "slow\nlate, again\n",
            "pos.txt.gz": gzip.compress(b"fine\n", mtime=0),
            "README.md": "notes",
            ".hidden": "x",
        },
        {"reviews.neg": "slow\nlate, again\n", "reviews.pos": "fine\n"},
        {"neg.csv": "text\nslow\nlate, again\n", "pos.csv": "text\nfine\n", "neutral.csv": "text\n"},
        {"neg/1.txt": "slow\n", "neg/2.txt": "late, again", "pos/1.txt": "fine"},
        {"neg/posts.txt": "slow\nlate, again\n", "pos/posts.txt": "fine\n"},
    ],
)
def test_directory_takes_its_labels_from_the_names_in_it(tmp_path, files):
    for name, content in files.items():
        write_file(tmp_path / name, content)
    assert read_pairs(tmp_path) == [("slow", "neg"), ("late, again", "neg"), ("fine", "pos")]


def test_file_in_a_label_subdirectory_is_one_post(tmp_path):
    for name, text in {"neg/1.txt": "差\n慢", "neg/2.txt": SIMPLIFIED[1], "pos/1.txt": SIMPLIFIED[0]}.items():
        write_file(tmp_path / name, text.encode("gbk"))
    assert read_pairs(tmp_path) == [("差\n慢", "neg"), (SIMPLIFIED[1], "neg"), (SIMPLIFIED[0], "pos")]


@pytest.mark.parametrize(
    ("names", "content", "message"),
    [
        (["train.txt", "test.txt"], "fine\n", "names a split"),
        (["pos.txt"], "fine\n", "fewer than two labels"),
        (["pos.txt", "neg/1.txt"], "fine\n", "both files and subdirectories"),
        (["a.csv", "b.csv"], "text,label\nfine,1\n", "several columns"),
        (["pos/1.txt", "pos/2.txt", "neg/1.txt"], "fine\nslow\n", "either a line or a file"),
    ],
)
def test_directory_of_anything_but_labels_is_rejected(tmp_path, names, content, message):
    for name in names:
        write_file(tmp_path / name, content)
    with pytest.raises(InputError, match=message):
        open_table(tmp_path)


def test_wide_csv_is_read_up_to_the_column_limit(tmp_path):
    def write_columns(count):
        return write_file(
            tmp_path / "a.csv", format_csv([[*map("c{}".format, range(count)), "text"], range(count + 1)])
        )

    assert list(open_table(write_columns(5000)).iter_texts()) == ["5000"]
    with pytest.raises(InputError, match="limit of 16,384 columns"):
        open_table(write_columns(delimited.MAX_COLUMN_COUNT))


@pytest.mark.parametrize("name", ["a.csv", "a.txt"])
def test_line_over_the_limit_is_rejected_with_its_number(tmp_path, monkeypatch, name):
    monkeypatch.setattr(delimited, "MAX_LINE_LENGTH", 1000)
    with pytest.raises(InputError, match="line 3: over the limit"):
        open_table(write_file(tmp_path / name, "text\nfine\n" + "x" * 100_000))


@pytest.mark.parametrize(
    ("name", "header", "ending", "last_texts"),
    [("a.tsv", "review\tlabel", "\t1", []), ("a.csv", "text", "", []), ("a.tsv", "review\tstars", "\t1", ["slow"])],
)
def test_post_that_contains_a_column_name_is_not_the_header(tmp_path, name, header, ending, last_texts):
    texts = ["fine", "like, comment, share, subscribe", *last_texts]
    content = "".join([f"{header}\n", *(f"{text}{ending}\n" for text in texts)])
    assert list(open_table(write_file(tmp_path / name, content)).iter_texts()) == texts
