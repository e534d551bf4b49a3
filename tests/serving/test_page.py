"""The chat page, in Chromium."""

import json

import pytest

from tests.browser import chromium
from tests.serving.conftest import ANSWERS
from tests.serving.servers import serving

pytestmark = pytest.mark.full
IDLE = "!document.getElementById('send').hidden"


@pytest.fixture(scope="module")
def browser():
    with chromium() as page:
        yield page


@pytest.fixture
def page(browser, server):
    browser.visit(server.url)
    browser.wait("document.title === 'animals'")
    browser.click("#toggle")
    browser.type("[name=temperature]", "0")
    yield browser
    assert browser.heard("Runtime.exceptionThrown") == []


def say(page, text):
    page.type("#text", text, enter=True)
    page.wait(IDLE)


def last_request(page):
    return json.loads(page.heard("Network.requestWillBeSent")[-1]["request"]["postData"])


def test_text_stays_text_and_nothing_comes_from_elsewhere(page, server):
    say(page, "tag")
    say(page, hostile := "<script>document.title = 1</script>")
    assert page.texts("article p")[:3] == ["tag", ANSWERS["tag"], hostile]
    assert page.texts("article p *") == []
    assert all(url.startswith((server.url, "data:")) for url in page.fetched)


def test_settings_and_history_are_sent_until_a_new_chat(page):
    say(page, "cow")
    page.type("#system", "Be brief.")
    page.type("[name=max_tokens]", "1")
    say(page, "cat")
    sent = last_request(page)
    assert [one["content"] for one in sent["messages"]] == ["Be brief.", "cow", ANSWERS["cow"], "cat"]
    assert (sent["temperature"], sent["max_tokens"], "top_p" in sent) == (0, 1, False)
    page.click("#clear")
    say(page, "dog")
    assert len(last_request(page)["messages"]) == len(page.texts("article")) == 2


def test_a_reply_streams_until_it_is_stopped(browser, trained):
    with serving(trained) as server:
        browser.visit(server.url)
        browser.wait("document.getElementById('about').textContent")
        browser.click("#toggle")
        browser.type("[name=max_tokens]", "32000")
        browser.type("[name=temperature]", "0")
        browser.type("#text", "The", enter=True)
        browser.wait("document.querySelector('.assistant p').textContent.length > 20")
        browser.click("#stop")
        browser.wait(IDLE)
        assert browser.texts("article small") == ["stopped"] and len(browser.texts("article p")[1]) > 20


def test_old_turns_fade_and_a_refused_question_comes_back(page):
    page.type("[name=max_tokens]", "4")
    for letter in "xyz":
        say(page, letter * 70)
    assert page.texts(".user.forgotten") == ["x" * 70] and "outgrown" in page.texts("#notice")[0]
    say(page, "q" * 300)
    assert (
        "limit is 192" in page.texts("#notice")[0] and page.value("document.getElementById('text').value") == "q" * 300
    )
    say(page, "cat")
    assert "z" * 70 in [one["content"] for one in last_request(page)["messages"]]


def test_it_asks_for_the_key(browser, talker):
    with serving(talker, "--api-key=secret") as server:
        browser.visit(server.url)
        browser.wait("!document.getElementById('unlock').hidden")
        browser.type("#key", "guess", enter=True)
        browser.wait("document.getElementById('notice').textContent.includes('wrong')")
        browser.type("#key", "secret", enter=True)
        browser.wait("document.title === 'animals'")
        say(browser, "cat")
        assert len(browser.texts("article p")) == 2
