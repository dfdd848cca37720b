import threading

from research_team import build_graph
from research_team_stand_in import stand_in

from towpath import Engine

QUESTION = {"question": "How long is the Wend Canal?"}


def test_the_agents_work_side_by_side_and_the_newer_source_wins(db):
    together = threading.Barrier(2, timeout=30)

    def model(messages, tools):
        if tools:
            together.wait()
        return stand_in(messages, tools)

    run = Engine(db).run(build_graph(model), QUESTION)
    case = run.questions[0].value
    assert (case["rounds"], case["report"].splitlines()[0]) == (
        2,
        "length: 38 miles (Boat survey, 2019)",
    )
    assert run.answer(True).resume().result["approved"] is True


def test_a_reviewer_sends_work_back_only_twice(db):
    def never_content(messages, tools):
        return "supervisor" if "You review" in messages[0]["content"] else stand_in(messages, tools)

    run = Engine(db).run(build_graph(never_content), QUESTION)
    assert run.questions[0].value["rounds"] == 3
    assert run.answer(False).resume().result["approved"] is False
