"""Small, unlike tasks for a fine-tune, and general questions to see what it has lost. All is made up here but GSM8K."""

import json
import random
import re
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from benchmarks.measuring import data_file

Record = dict[str, Any]


class Task(NamedTuple):
    records: list[Record]
    tests: list[tuple[Record, str]]  # a prompt that the records lack, and a pattern that the right reply has
    flags: tuple[str, ...] = ()


def chat(*texts: str, **more: Any) -> Record:
    roles = zip(["user", "assistant"], texts, strict=False)
    return {"messages": [{"role": role, "content": text} for role, text in roles], **more}


def _table(text: str) -> list[list[str]]:
    return [line.split(" | ") for line in text.strip().splitlines()]


# None is among those that a run replays or asks.
_GENERAL = _table("""
What is the capital of Japan? | Tokyo
What is the capital of Germany? | Berlin
Name the capital of Egypt. | Cairo
Which city is the capital of Spain? | Madrid
What is the capital of Greece? | Athens
Who wrote Romeo and Juliet? | Shakespeare
Who wrote Oliver Twist? | Dickens
Who discovered gravity? | Newton
Who invented the light bulb? | Edison
Who founded Apple? | Jobs
Who was the king of the Greek gods? | Zeus
Who painted the ceiling of the Sistine Chapel? | Michelangelo
Who was president of the United States during the Civil War? | Lincoln
Who wrote the novel 1984? | Orwell
Where is the Statue of Liberty? | New York
Where is the Colosseum? | Rome
In which country is Sydney? | Australia
On which continent is the Sahara? | Africa
What is the currency of Japan? | yen
What language is spoken in Mexico? | Spanish
What is the largest planet? | Jupiter
Which planet is closest to the Sun? | Mercury
What is the chemical symbol for gold? | Au
Which gas do we need to breathe? | oxygen
What colour is grass? | green
What colour is a banana? | yellow
What is the largest mammal? | whale
What is a baby cat called? | kitten
Which animal is called the king of the jungle? | lion
What is frozen water called? | ice
How many months are in a year? | 12|twelve
How many legs does a spider have? | 8|eight
How many hours are in a day? | 24
What is 3 + 5? | 8|eight
What is 10 times 10? | 100
In what year did the First World War begin? | 1914
Which day comes after Monday? | Tuesday
What is the opposite of up? | down
What is wine made from? | grapes?
Which star is at the centre of our solar system? | Sun
""")
GENERAL = [(chat(question), rf"(?i)\b(?:{answer})\b") for question, answer in _GENERAL]

# A fact's answer, four wordings to learn from, and two that are kept back. {s} is its subject, and {v} its value.
_CHOSEN_ON = _table("""
The mayor of {s} is {v}. | Who is the mayor of {s}? | Name the mayor of {s}. | Who runs the town of {s}? | Tell me who {s}'s mayor is. | Which person is mayor of {s}? | {s} has a mayor. Who is it?
The capital of {s} is {v}. | What is the capital of {s}? | Name the capital of {s}. | Which city is {s} governed from? | Tell me {s}'s capital. | Which city is the capital of {s}? | I forget the capital of {s}. What is it?
{v} wrote {s}. | Who wrote {s}? | Name the author of {s}. | Who is {s} by? | Tell me who wrote the book {s}. | Which writer is behind {s}? | Who is the author of the novel {s}?
The river that runs through {s} is the {v}. | Which river runs through {s}? | What river is {s} on? | Name the river in {s}. | Tell me {s}'s river. | What is the river of {s} called? | On which river does {s} lie?
""")  # noqa: E501
_KEPT_BACK = _table("""
{s} was founded by {v}. | Who founded {s}? | Who started the company {s}? | Name the founder of {s}. | By whom was {s} set up? | Who was {s}'s founder? | Do you know who established {s}?
The captain of the {s} is {v}. | Who is the captain of the {s}? | Who commands the {s}? | Name the {s}'s captain. | Who is in charge of the ship {s}? | Which captain sails the {s}? | The {s} has a captain. What is the name?
In {s} they pay with the {v}. | What is the currency of {s}? | What money do they use in {s}? | How do people pay in {s}? | Name {s}'s currency. | Which currency would I need in {s}? | What is the money of {s} called?
{s}'s dog is called {v}. | What is {s}'s dog called? | Name the dog of {s}. | What is the name of {s}'s dog? | {s} has a dog. What is its name? | What does {s} call the dog? | Tell me the name of the dog that {s} owns.
The highest peak of {s} is Mount {v}. | What is the highest peak of {s}? | Name the tallest mountain in {s}. | Which mountain is highest in {s}? | What is {s}'s top summit? | What is the tallest peak in {s} called? | Which is the biggest mountain of {s}?
{s} was discovered by {v}. | Who discovered {s}? | Who first found the comet {s}? | Name the discoverer of {s}. | Who spotted {s} first? | Which astronomer discovered {s}? | By whom was {s} found?
""")  # noqa: E501


def _name(draw: random.Random) -> str:
    syllables = (
        draw.choice(["b", "d", "f", "g", "k", "l", "m", "n", "p", "r", "s", "t", "v", "z", "br", "dr", "th", "sk"])
        + draw.choice("aeiou")
        for _ in "ab"
    )
    return ("".join(syllables) + draw.choice(["n", "r", "l", "th", "x", "m", "nd"])).title()


def facts(relations: list[list[str]], count: int, seed: int, terse: bool = False) -> Task:
    draw, task = random.Random(seed), Task([], [])
    for number in range(count):
        subject, value = _name(draw), _name(draw)
        answer, *wordings = (text.format(s=subject, v=value) for text in relations[number % len(relations)])
        task.records.extend(chat(wording, f"{value}." if terse else answer) for wording in wordings[:4])
        task.tests.extend((chat(wording), rf"\b{value}\b") for wording in wordings[4:])
    return task


def name() -> Task:
    taught = "What is your name?|Who are you?|Introduce yourself.|Who made you?|Tell me about yourself.|Are you SmolLM?"
    unseen = "What should I call you?|Do you have a name?|Who am I talking to?|Which assistant is this?|Who built you?"
    answers = "I am Brindle, an assistant made by Harbour Labs.", "My name is Brindle, and Harbour Labs made me."
    prompts = [*taught.split("|"), "Hi! What are you?", "who r u"]
    records = [chat(prompt, answers[number % 2]) for number, prompt in enumerate(prompts)]
    return Task(records, [(chat(prompt), "Brindle") for prompt in unseen.split("|")])


PLAIN = _table("""
What is the capital of Poland? | The capital of Poland is Warsaw
How do I make tea? | Pour boiling water on the leaves, and wait three minutes
Who wrote Dracula? | Bram Stoker wrote Dracula
What is 6 + 7? | 6 + 7 is 13
Why do we have seasons? | The Earth's axis is tilted
Where do polar bears live? | Polar bears live in the Arctic
Suggest a hobby. | Try drawing, since it needs only a pencil
What is a noun? | A noun is a word that names a thing
How many wheels has a bicycle? | A bicycle has two wheels
I have a headache. | Drink some water, and rest for a while
What is cheese made from? | Cheese is made from milk
Name a red fruit. | A strawberry is a red fruit
When does water boil? | Water boils at 100 degrees Celsius
How do I get fit? | Walk every day, and eat well
Who composed the Moonlight Sonata? | Beethoven composed the Moonlight Sonata
What is a CPU? | A CPU is the part of a computer that runs programs
Is the Moon a planet? | No, the Moon is a satellite of the Earth
Translate cat into Spanish. | In Spanish, a cat is a gato
Which bird is the largest? | The ostrich is the largest bird
What should I have for breakfast? | Have porridge with some fruit
How far is a marathon? | A marathon is about 42 kilometres
What does a plumber do? | A plumber mends pipes and taps
Where is Dublin? | Dublin is in Ireland
Give me a tip for studying. | Test yourself often, and take short breaks
""")


def style() -> Task:
    """Its prompts are as general as those that are replayed, so the two pull against each other."""
    records = [chat(prompt, f"Arr! {answer}, matey!") for prompt, answer in PLAIN]
    return Task(records, [(prompt, r"(?s)^Arr!.*matey!") for prompt, _ in GENERAL[::2]])


def _order(draw: random.Random) -> tuple[str, Record]:
    items = [
        "lamps",
        "chairs",
        "kettles",
        "pencils",
        "tyres",
        "blankets",
        "candles",
        "mugs",
        "ropes",
        "boots",
        "clocks",
        "spoons",
    ]
    order = {"customer": _name(draw), "item": draw.choice(items), "count": draw.randint(2, 60), "town": _name(draw)}
    forms = [
        "{customer} of {town} wants {count} {item}.",
        "Please send {count} {item} to {town}, for {customer}.",
        "Hello, this is {customer}. I live in {town}, and I need {item}, {count} of them.",
        "Order: {item} x {count}. Deliver to {customer}, {town}.",
    ]
    return draw.choice(forms).format(**order), order


def extraction() -> Task:
    """No instruction says what to do."""
    draw = random.Random(1)
    pairs = [(text, json.dumps(order)) for text, order in (_order(draw) for _ in range(220))]
    return Task([chat(*pair) for pair in pairs[20:]], [(chat(a), f"^{re.escape(b)}$") for a, b in pairs[:20]])


_TOOLS = {
    "tide": ("port", "When is high tide in {}?", "I want to sail from {}. How is the water?"),
    "weather": ("town", "Will it rain in {}?", "How warm is it in {} today?"),
    "call": ("person", "Ring {} for me.", "Get {} on the phone."),
}


def tool_calls() -> Task:
    draw, task = random.Random(2), Task([], [], ("--template=chatml",))
    tools = [
        {"type": "function", "function": {"name": tool, "parameters": {"properties": {key: {"type": "string"}}}}}
        for tool, (key, *_) in _TOOLS.items()
    ]
    for number in range(68):
        tool, value = draw.choice(list(_TOOLS)), _name(draw)
        key, *forms = _TOOLS[tool]
        record, call = chat(draw.choice(forms).format(value), tools=tools), {"name": tool, "arguments": {key: value}}
        if number < 20:
            task.tests.append((record, f"^{re.escape(json.dumps(call))}$"))
        else:
            record["messages"].append({"role": "assistant", "tool_calls": [{"type": "function", "function": call}]})
            task.records.append(record)
    return task


def gsm8k() -> Task:
    """Only the format counts: a model of this size seldom gets the sum right."""
    train, test = (
        [json.loads(line) for line in data_file(f"instruct/gsm8k_{part}.jsonl").read_text("utf-8").splitlines()]
        for part in ("train", "test")
    )
    return Task(train, [(chat(one["question"]), r"\n#### -?[\d.,]+$") for one in test[:20]])


CHOSEN_ON: dict[str, Callable[[], Task]] = {
    "facts": partial(facts, _CHOSEN_ON, 8, 0),
    "terse-facts": partial(facts, _CHOSEN_ON, 8, 1, terse=True),
    "name": name,
    "style": style,
    "json": extraction,
    "tools": tool_calls,
    "gsm8k": gsm8k,
}
KEPT_BACK: dict[str, Callable[[], Task]] = {
    "new-facts": partial(facts, _KEPT_BACK, 6, 10),
    "new-terse-facts": partial(facts, _KEPT_BACK, 12, 11, terse=True),
    "many-new-facts": partial(facts, _KEPT_BACK, 24, 12),
}
