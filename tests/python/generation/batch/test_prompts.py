import csv
import io
import json
import random
from pathlib import Path

import pytest

from stretto.base.errors import UsageError
from stretto.generation.batch.prompts import read_prompts


def read(name, content, encoding=None):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return [(each.line, each.text, each.negative, each.seed) for each in read_prompts(Path(name), encoding)]


def texts(*given):
    return [row[1] for row in read(*given)]


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_plain_text_in_any_encoding(encoding, ending):
    text = ending.join([" a café, text, 5 € ", "", "  ", '#1 "fox"', ""])
    assert read("p.txt", text.encode(encoding)) == [
        (1, "a café, text, 5 €", None, None),
        (4, '#1 "fox"', None, None),
    ]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("a café", "cp1252"), ("šedý vlk u řeky", "cp1250"), ("рыжая лиса", "cp1251"), ("红色的狐狸", "gbk")],
)
def test_other_code_pages_are_not_guessed(text, encoding):
    data = f"a fox\n{text}".encode(encoding)
    with pytest.raises(UsageError, match=r"must be text in UTF-8.*--encoding"):
        read("p.txt", data)
    assert texts("p.txt", data, encoding) == ["a fox", text]
    assert texts("p.txt", text.encode("utf-8-sig"), encoding) == [text]


@pytest.mark.parametrize("seed", range(40))
def test_what_a_writer_saves_is_read_back(seed):
    draw = random.Random(seed)

    def phrase():
        letters = " ,;|\"\\'é狐{}[]\u2028" + draw.choice("\t\n")  # a cell with both looks like several rows
        return "a" + "".join(draw.choices(letters, k=draw.randrange(12))) + "z"

    rows = [
        (phrase(), draw.choice([None, phrase()]), draw.choice([None, draw.getrandbits(64)])) for _ in range(6)
    ]
    header = draw.choice([("prompt", "negative_prompt", "seed"), ("PROMPT ", "Negative Prompt", "Seed")])
    table, order = io.StringIO(), draw.sample(range(3), 3)
    writer = csv.writer(
        table, delimiter=draw.choice(",;\t|"), quoting=draw.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL])
    )
    writer.writerows([row[column] for column in order] for row in [header, *rows])
    records = [dict(zip(header, row, strict=True)) for row in rows]
    lines = "\n\n".join(json.dumps(record, ensure_ascii=seed % 2) for record in records)
    for name, content in (
        ("p.csv", table.getvalue()),
        ("p.tsv", table.getvalue().encode("utf-16")),
        ("p.jsonl", lines),
        ("p.json", json.dumps(records, indent=2)),
    ):
        assert [row[1:] for row in read(name, content)] == rows


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (
            'Prompt\na fox, red; small\n"a ""cat"", white"\n',
            [(2, "a fox, red; small"), (3, 'a "cat", white')],
        ),
        ("sep=;\nMy list;\n\nprompt;seed\n;\na fox;1\nprompt;seed\na cat\n", [(6, "a fox"), (8, "a cat")]),
        (",prompt\n0,a fox\n", [(2, "a fox")]),
        ("```csv\nprompt,seed\na fox,1\n```\n", [(3, "a fox")]),
        ("Prompts\n\nid,prompt,seed,\n1,a fox,,\n", [(4, "a fox")]),
        ("caption\nan owl\ncaption\n", [(2, "an owl"), (3, "caption")]),
        ('prompt\n"a terminal, prompt, green"\n', [(2, "a terminal, prompt, green")]),
        ('prompt,seed\n"a fox, red\nat dawn",1\n', [(2, "a fox, red\nat dawn")]),
        ('id, caption\n1, "two\nlines" \n2, a cat', [(2, "two\nlines"), (4, "a cat")]),
    ],
)
def test_tables_as_people_lay_them_out(content, expected):
    assert [row[:2] for row in read("p.CSV", content)] == expected


@pytest.mark.parametrize("first", ["[oil] a {red|blue} fox", "{a|b} fox", '"Starry Night"', "text"])
def test_plain_text_may_look_a_little_like_something_else(first):
    prompts = [first, "a terminal, prompt, green text", "prompt"]
    assert texts("p.txt", "\n".join(prompts)) == prompts


def test_a_prompt_may_begin_with_a_quotation():
    text = '"Starry Night" by van Gogh'
    rows = read("p.tsv", f'prompt\tnegative\tseed\n{text}\t"a ""b"""\t1\n"two\nlines"\n')
    assert rows == [(2, text, 'a "b"', 1), (3, "two\nlines", None, None)]
    assert texts("p.csv", f"Prompt\n{text}\na fox") == [text, "a fox"]


def test_seeds_saved_as_floats_and_fields_that_are_not_read(capsys):
    assert read("p.csv", "prompt,seed,steps\na,42.0,9\nb,,9") == [(2, "a", None, 42), (3, "b", None, None)]
    assert "not read: 'steps'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.txt", " \n\n", "got none"),
        ("p.csv", "", "got none"),
        ("p.csv", "prompt\n", "got none"),
        ("p.txt", "a\n" + "b" * 20_001, "line 2: prompt must have at most 20000"),
        ("p.txt", "a fox in a box\nand a \0", "line 2: must be text"),
        ("p.txt", "é\n".encode() + b"\xe9", "must be text in UTF-8"),
        ("p.txt", "a\nb".encode("utf-16")[:-1], "must be text in UTF-16"),
        ("p.csv", b"PK\x03\x04\x14\x00\xe9\x00", "save it as UTF-8 text or CSV"),
        ("p.txt", '[\n  "an owl",\n  "a bee"\n]', "line 1: looks like JSON; name the file .json"),
        ("p.txt", '{"prompt": "an owl"}', "line 1: looks like JSON"),
        ("p.txt", "\nPrompt\tSeed\nan owl\t1", "line 2: looks like a header; name the file .csv"),
        ("p.csv", "prompt\na fox\nterminal,prompt,green\n", "line 3: may be a header or a prompt"),
        (
            "p.tsv",
            'prompt\tnegative\n"Dawn\tblur\nan owl\na 7"\tfog\n',
            "line 2: has a quote that only line 4",
        ),
        ("p.csv", 'seed,prompt\n1,"Dawn\n2,an owl\n3,a 7"\n', "line 2: has a quote that only line 4"),
        ("p.csv", "\na fox,blur\na cat,text\na bee,x", "line 2: must be a header"),
        ("p.csv", "prompt,seed\na fox, red,1\n", "line 2: has 3 cells"),
        ("p.csv", 'prompt,seed\na,1\n"b,2\nc,3\n', "line 3: a quoted cell must end"),
        ("p.csv", "prompt,,\na fox, red, oil\n", "line 2: has 3 cells, and the header names 1"),
        ("p.csv", "prompt,,seed\na fox, red,1\n", "line 2: has 3 cells"),
        ("p.tsv", 'prompt\tseed\na\t1\n"b\t2\n', "line 3: a quoted cell must end"),
        ("p.csv", "prompt,seed\n,1\n", "line 2: has no prompt"),
        ("p.csv", "prompt,Prompt\na,b\n", "prompt twice"),
        *(
            ("p.csv", f"prompt;seed\na;{seed}\n", "line 2: seed must be")
            for seed in ("-1", "1.5", "1.000", "1,234", "1.2E+11", 2**64, "x")
        ),
        ("p.jsonl", '"a"\n{"prompt": "b"\n"c"', "line 2: must be JSON"),
        ("p.jsonl", '"a"\n\n7', "line 3: must be a string"),
        ("p.jsonl", '{"prompt": ["a"]}', "line 1: prompt must be text"),
        ("p.jsonl", r'{"prompt": "\ud800"}', "line 1: prompt must be text"),
        ("p.jsonl", '{"prompt": "a", "seed": true}', "line 1: seed must be"),
        ("p.json", '[{"prompt": "a"},\n', "line 1: must be JSON"),
        pytest.param("p.jsonl", "[" * 100_000, "line 1: must be JSON", id="deep"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_bad_file_names_its_line(name, content, message):
    with pytest.raises(UsageError, match=message):
        read(name, content)
