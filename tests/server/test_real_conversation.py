"""A conversation with a real small model, through a thread's page. Its answers are not judged.

It is opt-in: see `support/real_model.py`.
"""

import openai
import pytest
from playwright.sync_api import expect
from support.browser import press
from support.real_model import MODEL, OPT_IN, model_served

from towpath import Engine
from towpath.agents import Agent, OpenAIChat

pytestmark = OPT_IN

RECORD_DRAFTS = """() => {
  window.drafts = new Set();
  const record = () => drafts.add(document.querySelector(".streaming .text")?.textContent ?? "");
  const changes = {subtree: true, childList: true, characterData: true};
  new MutationObserver(record).observe(document, changes);
}"""


@pytest.fixture
def served(db):
    with model_served() as address:
        model = OpenAIChat(MODEL, client=openai.OpenAI(**address), max_tokens=12)
        with Engine(db, flows=[Agent(model, name="guide")]) as engine:
            yield engine


def test_a_conversation_of_several_turns(served, worker, new_tab):
    page = new_tab("/flows/guide")
    page.get_by_role("link", name="New conversation").click()
    box, said = page.get_by_label("Message", exact=True), page.locator(".said")
    expect(box).to_be_focused()
    page.evaluate(RECORD_DRAFTS)
    questions = ["What is a canal?", "Who digs one?", "How long does that take?"]
    for turn, question in enumerate(questions, 1):
        box.fill(question)
        box.press("Enter")
        expect(said).to_have_count(2 * turn, timeout=300_000)
    expect(page.locator("#run-status")).to_have_text("succeeded")
    messages = served.runs()[0].result["messages"]
    print([it.content for it in messages])
    expect(said).to_have_text([it.content for it in messages])
    assert [it.content for it in messages[::2]] == questions
    prompts = [it.usage_metadata["input_tokens"] for it in messages[1::2]]
    assert prompts[0] < prompts[1] < prompts[2]  # The model was given the earlier turns.
    drafts, replies = page.evaluate("[...drafts]"), [it.content for it in messages[1::2]]
    assert len(drafts) > 2 * len(replies)
    assert all(any(reply.startswith(draft) for reply in replies) for draft in drafts)

    press(page.locator(".message").nth(2), "Edit")
    page.keyboard.type(" Be brief.")
    page.keyboard.press("Enter")
    expect(said.nth(2)).to_have_text("Who digs one? Be brief.")
    expect(said).to_have_count(4, timeout=300_000)
