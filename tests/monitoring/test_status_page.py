"""The status page in headless Chromium."""

import re
import shutil
from collections.abc import Iterator
from functools import partial

import pytest
from conftest import ADMIN_KEY, API_KEY, TEAM_KEY, Cluster
from harness import PATIENCE, salt
from playwright.sync_api import Browser, Page, Route, expect, sync_playwright

MARKUP = "<img src=x onerror=alert(1)>"
GREEDY = {"temperature": 0}

expect.set_options(timeout=PATIENCE * 1000)


@pytest.fixture(scope="module")
def browser() -> Iterator[Browser]:
    chromium = shutil.which("chromium")
    assert chromium, "chromium is missing: run .ci/run monitoring"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def page(browser: Browser, cluster: Cluster) -> Iterator[Page]:
    """The page, which must throw nothing, break no rule of its policy, and ask only the router."""
    page = browser.new_page()
    page.set_default_timeout(PATIENCE * 1000)
    complaints, urls = [], []
    page.on("pageerror", lambda error: complaints.append(error.message))
    page.on("console", lambda message: complaints.append(message.text))
    page.on("request", lambda request: urls.append(request.url))
    page.goto(cluster.url)
    yield page
    page.close()
    assert [text for text in complaints if not re.search("status of 40[13]|ERR_INTERNET_DISCONNECTED", text)] == []
    assert all(url.startswith(f"{cluster.url}/") for url in urls)


def log_in(page: Page, key: str) -> None:
    page.get_by_label("Admin key").fill(key)
    page.get_by_role("button", name="Open").click()


def send_with(options: dict[str, object], route: Route, _: object = None) -> None:
    route.continue_(post_data=route.request.post_data_json | options)


def test_only_the_admin_key_opens_it(page: Page, cluster: Cluster) -> None:
    log_in(page, API_KEY)
    expect(page.locator("#login-error")).to_have_text("That is not the admin key.")
    expect(page.locator("#workers tr")).to_have_count(0)
    log_in(page, ADMIN_KEY)
    for worker in cluster.admin.get("/v1/cluster").json()["workers"]:
        expect(page.locator("#workers tr", has_text=worker["id"])).to_contain_text(worker["role"])

    page.context.set_offline(True)
    expect(page.locator("#connection")).to_have_text("offline")
    expect(page.locator("#workers .state")).to_have_text(["unknown", "unknown"])
    page.get_by_label("Message").fill("Hello")
    page.get_by_label("Message").press("Enter")
    expect(page.locator("#chat-error")).to_have_text("The router cannot be reached.")
    expect(page.locator("#outage")).to_be_in_viewport()
    page.context.set_offline(False)
    expect(page.locator("#connection")).to_have_text("live")
    expect(page.locator("#workers .state")).to_have_text(["ready", "ready"])
    expect(page.locator("#chat-error")).to_be_hidden()


def test_a_request_shows_up_live_and_its_id_stays_text(page: Page, cluster: Cluster) -> None:
    log_in(page, ADMIN_KEY)
    expect(page.locator("#connection")).to_have_text("live")
    workers = page.locator("#workers").text_content()
    cluster.complete(f"{salt()} is a word that", MARKUP)
    expect(page.locator("#workers")).not_to_have_text(workers)
    for plot in ["First token", "Token gap", "Output", "KV transfer"]:
        line = page.locator("#plots section", has_text=plot).locator("path.first")
        expect(line).to_have_attribute("d", re.compile(r" -1\b| -0\.\d"))
    expect(page.locator("#handoffs")).to_contain_text("MiB")

    page.get_by_label("Filter requests").fill("onerror")
    row = page.locator("#requests details")
    expect(row.locator("summary code")).to_have_text(MARKUP)
    row.click()
    expect(row.locator("dl")).to_contain_text("4 generated")
    widths = row.locator(".bar span").evaluate_all("spans => spans.map(span => parseFloat(span.style.width))")
    assert sum(widths) == pytest.approx(100, abs=1)
    expect(page.locator("main img")).to_have_count(0)


def test_chat_streams_with_the_key_that_opened_the_page(page: Page) -> None:
    log_in(page, ADMIN_KEY)
    # Greedy, so that the answers are the same in every run.
    page.route("**/completions", partial(send_with, GREEDY))
    question = f"{MARKUP} Write a very long story."
    page.get_by_label("Message").fill(question)
    page.get_by_role("button", name="Send").dblclick()
    expect(page.locator("#messages .user")).to_have_text(question)
    expect(page.locator("#messages .assistant")).to_contain_text(re.compile(r"\w"))
    page.get_by_role("button", name="Clear").click()
    expect(page.locator("#send")).to_have_text("Send")

    page.reload()
    page.get_by_label("Message").fill("What is the capital of France?")
    page.get_by_label("Message").press("Enter")
    expect(page.locator("#messages .assistant")).to_contain_text("Paris")
    expect(page.locator("#messages small")).to_contain_text("tokens/s")


def test_an_answer_that_was_ended_for_it_says_so(page: Page, cluster: Cluster) -> None:
    log_in(page, ADMIN_KEY)
    for max_tokens, note in [(2, "length limit"), (1500, "aborted")]:
        options = {"max_tokens": max_tokens, "ignore_eos": True, "request_id": "chat"} | GREEDY
        page.route("**/completions", partial(send_with, options))
        page.get_by_role("button", name="Clear").click()
        page.get_by_label("Message").fill("Hello")
        page.get_by_label("Message").press("Enter")
        expect(page.locator("#messages .assistant")).to_contain_text(re.compile(r"\w"))
        if note == "aborted":
            cluster.admin.post("/abort_request", json={"rid": "chat"}).raise_for_status()
        expect(page.locator("#messages small")).to_contain_text(note)


def test_the_filter_finds_refused_requests_and_lost_workers(page: Page, cluster: Cluster) -> None:
    for request_id, body in [("Bad-Value", {"prompt": "a", "temperature": -1}), ("Bad-Type", {"prompt": {}})]:
        assert cluster.admin.post("/v1/completions", json=body, headers={"x-request-id": request_id}).status_code == 400
    log_in(page, ADMIN_KEY)
    page.get_by_label("Filter requests").fill("bAD-")
    expect(page.locator("#requests .marks")).to_have_text(["invalid", "invalid"])

    # The cluster is shared, so the router's record of a failover is made up here. The router's own tests check it.
    recent = cluster.admin.get("/v1/cluster/requests").json()
    failover = {"worker": "gone", "cause": "worker_lost"}
    recent["requests"][-1] |= {"request_id": "resumed", "failovers": 1, "failed_over_from": [failover]}
    page.route("**/v1/cluster/requests", lambda route: route.fulfill(json=recent))
    page.get_by_label("Filter requests").fill("gone")
    expect(page.locator("#requests .failover")).to_have_count(1)
    page.locator("#requests summary").click()
    expect(page.locator("#requests dl")).to_contain_text("from gone (worker_lost)")


def test_it_suits_a_phone_a_keyboard_and_a_selection(page: Page, cluster: Cluster) -> None:
    cluster.complete("One more", "second-row", 1)
    page.set_viewport_size({"width": 390, "height": 800})
    log_in(page, ADMIN_KEY)
    worker = page.locator("#workers code").first
    worker.select_text()
    cluster.complete(f"{salt()} is a word that", "after-selecting")
    rows = page.locator("#requests summary")
    expect(rows.first).to_contain_text("after-selecting")
    assert page.evaluate("getSelection().toString()") == worker.text_content()

    rows.first.scroll_into_view_if_needed()
    expect(rows.first.locator(".number")).to_be_in_viewport(ratio=1)
    assert page.locator("#requests").evaluate("list => list.scrollWidth <= list.clientWidth")

    page.get_by_label("Order of requests").press("Tab")
    page.keyboard.press("ArrowDown")
    expect(rows.nth(1)).to_be_focused()
    page.keyboard.press("Tab")
    expect(page.locator("#requests :focus")).to_have_count(0)


def test_the_browser_is_told_to_refuse_markup(browser: Browser, cluster: Cluster) -> None:
    page = browser.new_page()
    assert page.goto(cluster.url).headers["content-security-policy"].startswith("default-src 'none';")
    attempt = "() => { try { document.body.innerHTML = '<b>' } catch (error) { return error.name } }"
    assert page.evaluate(attempt) == "TypeError"
    assert cluster.admin.get("/status/absent.js").status_code == 404
    page.close()


def test_it_shows_what_each_key_has_used(page: Page, cluster: Cluster) -> None:
    for tokens, status in [(3, 200), (200, 429)]:
        body = {"prompt": [5, 6], "max_tokens": tokens, "ignore_eos": True}
        reply = cluster.admin.post("/v1/completions", json=body, headers={"authorization": f"Bearer {TEAM_KEY}"})
        assert reply.status_code == status
    log_in(page, ADMIN_KEY)
    cells = page.locator("#usage tr", has_text="search").locator("td")
    expect(cells).to_have_text(['search <b>"1"</b>', "SmolLM2-135M-Instruct", "2", "1", "2", "0", "3", "202"])
    page.get_by_label("Filter requests").fill("search")
    expect(page.locator("#requests .pill")).to_have_text(["rate_limited", "done"])
    assert TEAM_KEY not in page.content()
