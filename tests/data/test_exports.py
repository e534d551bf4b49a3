"""Exported chats become dialogues in which one speaker answers."""

import csv
import io
import json
from datetime import UTC, datetime
from pathlib import Path

import pytest

from uzaleat.data import Source, holds_export
from uzaleat.data.readers import formats
from uzaleat.errors import UzaleatError
from uzaleat.tokenizer.dialogue import Dialogue, exchange

CASES = Path(__file__).parent / "cases"
A, B, C = "Speaker A", "Spéaker B", "Speaker C"
CHAT = [  # the day and hour, the minute, the speaker, and the text or None for media or a notice
    ((1, 11), 50, B, "Nobody asked."),
    ((1, 11), 58, A, "Is the slip free?"),
    ((1, 12), 1, C, "And: the crane?\nWe need both."),
    ((1, 12), 2, B, None),
    ((1, 12), 3, B, "Yes, until noon 🙂"),
    ((1, 13), 4, B, "Bring the rope."),
    ((1, 13), 5, A, "Nobody answers."),
    ((2, 23), 59, A, "Łeba?"),
    ((3, 0), 1, B, "Tomorrow."),
]
POSTS = [(datetime(2026, 3, *day, minute, tzinfo=UTC), name, text) for day, minute, name, text in CHAT]
EXPECTED = [
    exchange("Is the slip free?\nAnd: the crane?\nWe need both.", "Yes, until noon 🙂\nBring the rope."),
    exchange("Łeba?", "Tomorrow."),
]


def telegram(posts=POSTS):
    return {
        "messages": [
            {"type": "message", "date": f"{time:%FT%T}", "from": name, "text": text or "Not mine."}
            | ({} if text else {"forwarded_from": C})
            for time, name, text in posts
        ]
    }


def discord():
    return {
        "messages": [
            {"type": "Default" if text else "Call", "timestamp": f"{time:%FT%T}.12+01:00", "content": text or "Rang."}
            | {"author": {"name": name.lower().replace(" ", "_"), "nickname": name}}
            for time, name, text in POSTS
        ]
    }


def discord_table(form):
    rows = [[1, f"{name}#01", time.strftime(form), text or "Pinned a message.", ""] for time, name, text in POSTS]
    csv.writer(text := io.StringIO()).writerows([["AuthorID", "Author", "Date", "Content", "Attachments"], *rows])
    return text.getvalue()


def meta(notice):
    def garbled(text):
        return text.encode().decode("latin-1")

    return {
        "messages": [
            {"sender_name": garbled(name), "timestamp_ms": 1000 * time.timestamp()}
            | {key: garbled(x) if key == "content" else x for key, x in ({"content": text} if text else notice).items()}
            for time, name, text in reversed(POSTS)
        ]
    }


def whatsapp(form, placeholder="<Media omitted>"):
    lines = [f"{time.strftime(form)}{name}: {text or placeholder}\n" for time, name, text in POSTS]
    notice = f"\u200e{POSTS[4][0].strftime(form)}" + ("Club: \u200e" if "[" in form else "") + 'X named it "A: B"\n'
    return "".join([*lines[:5], notice, *lines[5:]])


ANDROID, IOS = "%d/%m/%Y, %H:%M - ", "[%d.%m.%y, %H:%M:%S] "
NOTICES = [
    {"photos": []},
    {"content": "Spéaker sent an attachment."},
    {"content": "Reacted 👍 to your message "},
    {"content": "Zadzwonił.", "call_duration": 3},
    {"content": "Wysłał załącznik.", "share": {"link": "https://example.org"}},
]
FORMS = ["%m/%d/%y, %I:%M\u202f%p - ", "[%m/%d/%y, %I:%M:%S %p] ", "%Y-%m-%d %H:%M - ", "[%d.%m.%Y klo %H.%M.%S] "]
PLACEHOLDERS = [
    "<Medien ausgeschlossen>",
    "IMG-20260301-WA0001.jpg (Datei angehängt)",
    "This message was deleted",
    "null",
]
FILES = [
    ("a.json", json.dumps(telegram(), indent=1)),
    ("a.json", json.dumps({"about": "x", "chats": {"list": [{"messages": []}, telegram()]}})),
    ("a.json", json.dumps(discord(), indent=2)),
    *(("a.csv", discord_table(form)) for form in ("%FT%T.0000000+01:00", "%d-%b-%y %I:%M %p", "%d.%m.%Y %H:%M")),
    *(("a.json", json.dumps(meta(notice), indent=2)) for notice in NOTICES),
    *(("a.txt", whatsapp(form)) for form in (ANDROID, IOS, *FORMS)),
    ("a.txt", whatsapp("%Y/%m/%d %p%I:%M - ").replace("AM", "上午").replace("PM", "下午")),
    ("a.txt", whatsapp("%d/%m/%y, %I:%M %p - ").replace("AM", "a.\xa0m.").replace("PM", "p.\xa0m.")),
    *(("a.txt", whatsapp(ANDROID, text)) for text in PLACEHOLDERS),
    *(
        ("a.txt", whatsapp(IOS, text))
        for text in ("\u200eBild weggelassen", "a.pdf • \u200e3 pages \u200edocument omitted")
    ),
    ("a.txt", whatsapp(ANDROID).replace("Tomorrow.", "Tomorrow. <This message was edited>")),
]


@pytest.mark.parametrize(("name", "content"), FILES, ids=range(len(FILES)))
def test_every_export_of_one_chat_gives_the_same_dialogues(write, read, name, content):
    path = write(name, content)
    assert read(path, speaker=B, strict=True)[0] == EXPECTED
    for speaker in None, "Nobody":
        with pytest.raises(UzaleatError, match=r"(?i)spéaker.b\S* \(4\), speaker.a\S* \(3\), .* --speaker "):
            read(path, speaker=speaker)


def test_the_case(read):
    records, report = read(CASES / "messenger_export.json", speaker="speaker b")
    assert records == [exchange("Is the slip free?", "Yes, until noon\nBring the long rope.")]
    assert report.files[0].shape == "Telegram export"
    with pytest.raises(UzaleatError, match="'Speaker A' never answers"):
        read(CASES / "messenger_export.json", speaker="Speaker A")


def test_chats_are_kept_apart_and_an_endless_one_is_cut(write, read):
    def chat(*names):
        return telegram([(POSTS[0][0], name, "x") for name in names])

    account = {"chats": {"list": [chat(A), chat(B), chat(*[A, B, B] * 60)]}}
    records, _ = read(write("a.json", json.dumps(account)), speaker=B)
    assert records == [Dialogue(exchange("x", "x\nx").messages * count) for count in (50, 10)]


def test_a_late_reply_is_kept_within_a_day_and_what_is_left_out_is_counted(write, read):
    times = [datetime(2026, 3, day, hour, tzinfo=UTC) for day, hour in ((1, 9), (1, 19), (2, 9), (4, 9))]
    chat = telegram(zip(times, (A, B, A, B), "qarb", strict=True))
    records, report = read(write("a.json", json.dumps(chat)), speaker=B)
    assert records == [exchange("q", "a")] and report.lines()[1].endswith("answer no text: 2")


def test_a_reply_to_a_picture_is_no_part_of_the_answer_before_it(write, read):
    posts = [(A, "q"), (B, "a"), (A, ""), (B, "Nice boat."), (A, "r"), (A, ""), (B, "b")]
    messages = [{"type": "message", "date": "2026-03-01T09:00", "from": name, "text": text} for name, text in posts]
    lines = [f"01/03/2026, 09:00 - {name}: {text or '<Media omitted>'}\n" for name, text in posts]
    shares = [{"sender_name": n, "timestamp_ms": 2e12, "content": x or "Speaker sent a photo."} for n, x in posts[::-1]]
    for name, content in (
        ("a.json", [{"messages": messages}]),
        ("b.txt", "".join(lines)),
        ("c.json", [{"messages": shares}]),
    ):
        assert read(write(name, content), speaker=B)[0] == [exchange("q", "a"), exchange("r", "b")]


def test_a_table_of_messages_is_a_chat_if_a_speaker_is_named(write, read):
    rows = [{"Timestamp": int(time.timestamp()), "Sender": name, "Text": text} for time, name, text in POSTS if text]
    assert read(path := write("a.jsonl", rows), speaker=B)[0] == EXPECTED
    assert read(path)[0] == [row["Text"] for row in rows]
    path = write("a.csv", f"chat_id,speaker,text\n1,{A},q\n1,{B},a\n2,{B},Hello.\n2,{A},r\n2,{B},b\n")
    assert read(path, speaker=B)[0] == [exchange("q", "a"), exchange("r", "b")]


def test_a_speaker_is_never_ignored_in_silence(write, read):
    with pytest.raises(UzaleatError, match="no chat, so --speaker cannot"):
        read(texts := write("a.csv", f"who,text\n{A},q\n{B},a\n"), speaker=B)
    for paths in [texts, write("b.txt", whatsapp(ANDROID))], [write("c.csv", "question,answer\nq,a\n")]:
        assert read(*paths, speaker=B)[1].notes() == [f"{paths[0]}: it is no chat, so --speaker does nothing to it."]


def test_dates_as_a_spreadsheet_saves_them(write, read):
    def saved(*dates):
        return write(
            "a.csv", f"Author ID,Author,Date,Content\n1,{A},{dates[0]},q\n2,{B},{dates[1]},a\n2,{B},{dates[2]},b"
        )

    assert read(saved(46082.49, 46082.5, 46083), speaker=B)[0] == [exchange("q", "a")]
    with pytest.raises(UzaleatError, match="the date 'Monday' cannot be read"):
        read(saved(*["Monday"] * 3), speaker=B)


def test_a_large_chat_is_read_across_the_readers_cuts(write, read, monkeypatch):
    monkeypatch.setattr(formats, "TEXT_RECORD_CHARS", 70)
    assert read(write("a.txt", whatsapp(ANDROID)), speaker=B)[0] == EXPECTED


@pytest.mark.parametrize(
    "text",
    [
        "[2026-03-01 09:00:00] web: started\n[2026-03-01 09:00:01] db: ready\n",
        "01/03/2026 09:00 - INFO: started\n01/03/2026 09:01 - ERROR: stopped\n",
        "01/03/2026, 09:00 - Rain all day.\n",
    ],
)
def test_a_log_is_no_chat(write, read, text):
    assert read(path := write("a.txt", text))[0] == [text] and not holds_export(Source((path,)))


def test_a_chat_may_be_read_as_text(write, read):
    assert read(path := write("a.txt", whatsapp(ANDROID)), text_key="text")[0] == [whatsapp(ANDROID)]
    assert holds_export(Source((path,)))


def test_chatgpt_follows_the_branch_that_was_shown(write, read):
    def conversation(*nodes):
        mapping = {"root": {"message": None, "parent": None}}
        for name, parent, role, part, *more in nodes:
            message = {"author": {"role": role}, "content": {"content_type": "text", "parts": [part]}}
            mapping[name] = {"parent": parent, "message": message | dict(more)}
        return {"title": "t", "mapping": dict(reversed(mapping.items())), "current_node": "end"}

    first = conversation(
        ("0", "root", "system", ""),
        ("1", "0", "user", "q"),
        ("2", "1", "assistant", "search(q)", ("recipient", "web")),
        ("3", "2", "tool", "found"),
        ("end", "3", "assistant", "a【3†source】 \ue200cite\ue202turn0\ue201"),
        ("4", "1", "assistant", "regenerated"),
    )
    second = conversation(
        ("1", "end", "user", "r"),  # a loop, as only a damaged file has
        ("2", "1", "assistant", "b"),
        ("3", "2", "user", {"content_type": "image_asset_pointer"}),
        ("end", "3", "assistant", "A red trawler."),
    )
    assert read(write("conversations.json", json.dumps([first, second])))[0] == [exchange("q", "a"), exchange("r", "b")]
