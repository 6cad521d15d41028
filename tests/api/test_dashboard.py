"""The dashboard, in a real Chromium."""

import re

import pytest
from playwright import sync_api
from playwright.sync_api import expect

from tests.support.cloud import SCHEDULER, Process
from tests.support.http import ML, OPERATOR, gpu_host
from tests.support.servers import find_program
from tests.support.shapes import ask, refusal, start

MARKUP = "<img src=x onerror=alert(1)>&amp;"

pytestmark = pytest.mark.xdist_group("browser")
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    program = find_program("chromium", "chromium")
    quiet = ["--disable-gpu", "--disable-background-networking", "--disable-component-update"]
    with sync_api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=quiet)


@pytest.fixture
def visit(browser):
    """Opens a page, which must raise no error and ask no other site."""
    troubles = []
    with browser.new_context() as context:

        def visit(url):
            page, origin = context.new_page(), str(url)
            page.on("pageerror", troubles.append)
            page.on("dialog", troubles.append)
            page.on("request", lambda r: r.url.startswith(origin) or troubles.append(r.url))
            page.goto(origin)
            return page

        yield visit
    assert not troubles


def test_it_follows_the_fleet(api, cloud, visit):
    page = visit(api.base_url)
    expect(page.locator("#aggregates")).to_contain_text("8 of 8")
    expect(page.locator("#map .rack")).to_have_count(2)
    start(cloud, "trainer", gpus=2, force_hosts=["secret-1"], project_id="ml")
    cloud.disable_host("secret-2", "fan")
    expect(page.locator("#aggregates")).to_contain_text("4 of 8")
    expect(page.locator("#map a.disabled")).to_have_attribute("title", re.compile("^secret-2"))
    page.locator("#map a.use4").click()
    expect(page.locator("#host li li li").last).to_have_text("gpu1 PGPU 1 of 1trainer (ml)")
    page.get_by_label("Find a host").fill("T-3")
    expect(page.locator("#map a:visible")).to_have_count(1)


def test_leases_lie_on_a_calendar(api, cloud, visit):
    cloud.create_lease(ask(gpus=2, count=4), "now", "1h", id="first")
    cloud.create_lease(ask(gpus=2), "+2h", "2h", id="later")
    page = visit(api.base_url)
    first, later = (page.locator(f".track .{s}").bounding_box() for s in ("active", "reserved"))
    assert later["x"] == pytest.approx(first["x"] + 2 * first["width"], abs=5)
    assert later["width"] == pytest.approx(2 * first["width"], abs=5)


def test_a_refusal_and_a_question_have_their_funnels(api, cloud, visit):
    start(cloud, "placed")
    refusal(cloud, ask(gpus=3))
    page = visit(api.base_url)
    expect(page.locator("#decisions button")).to_have_count(2)
    page.get_by_label("Only refusals").check()
    expect(page.locator("#decisions button")).to_have_count(1)
    page.locator("#decisions button").click()
    expect(page.locator("#why tr", has_text="PGPU")).to_contain_text("\N{MINUS SIGN}4")

    for query, answer in (("PGPU:1", "It would be placed"), ("PGPU:3", "short of"), ("?", "query")):
        page.get_by_label("Query").fill(f"resources={query}")
        page.get_by_role("button", name="Explain").click()
        expect(page.locator("#explain > :is(.content, .problem)", has_text=answer)).to_be_visible()
    expect(page.locator("#explain .content")).to_be_empty()
    assert len(cloud.list_claims()) == 1


def test_names_are_text_whatever_they_hold(api, cloud, visit):
    odd = gpu_host(MARKUP, topology={"rack": MARKUP}, capabilities={MARKUP: [MARKUP]})
    cloud.apply({"hosts": [odd], "aggregates": {MARKUP: {"hosts": [MARKUP], "stack": "default"}}})
    request = ask(MARKUP, gpus=1, project_id=MARKUP, aggregate=MARKUP)
    cloud.create_lease(request, "now", "1h")
    cloud.disable_host(MARKUP, MARKUP)
    refusal(cloud, ask(project_id=MARKUP, aggregate=MARKUP))
    page = visit(api.base_url)
    page.locator("#map a.disabled").click()
    page.locator("#decisions button").first.click()
    for section in ("aggregates", "map", "host", "leases", "decisions", "why"):
        expect(page.locator(f"#{section}")).to_contain_text(MARKUP)
    expect(page.locator("img")).to_have_count(0)


def test_a_token_shows_what_its_holder_may_see(guarded, cloud, visit):
    cloud.create_lease(ask(project_id="ml"), "now", "1h", id="ours")
    page = visit(guarded.base_url)

    def sign_in(token):
        page.get_by_label("Token").fill(token)
        page.get_by_role("button", name="Sign in").click()

    sign_in("wrong")
    expect(page.locator("#sign-in")).to_contain_text("not known")
    sign_in(ML)
    expect(page.locator("#leases")).to_contain_text("ours")
    expect(page.locator("section:visible h2")).to_have_text(["Leases", "Recent decisions", "Why"])
    assert "secret" not in page.content()
    page.get_by_role("button", name="Sign out").click()
    sign_in(OPERATOR)
    expect(page.locator("#map a")).to_have_count(4)


def test_the_demo_keeps_moving_and_its_end_is_noticed(tmp_path, visit):
    with Process([*SCHEDULER, "demo", "--serve", "--hosts=72"], tmp_path / "log") as demo:
        try:
            page = visit(re.search(r"http://\S+", demo.wait_for("The dashboard is at").log)[0])
            expect(page.locator("#map a")).to_have_count(72)
            newest = page.locator("#decisions button").first
            expect(newest).not_to_have_text(newest.inner_text())
        finally:
            demo.terminate()
    assert demo.returncode == 0, demo.log
    expect(page.locator("#map")).to_contain_text("The API does not answer")
