"""A rule-based stand-in for a model, so that the research team runs offline."""

import json


def stand_in(messages: list[dict], tools: list[dict]) -> dict | str:
    role, last = messages[0]["content"], messages[-1]
    if role.startswith("You review"):
        return "approve" if "locks" in json.loads(last["content"])["report"] else "supervisor"
    if role.startswith("You supervise"):
        topics = "opened locks" if json.loads(last["content"])["report"] else "length"
        return json.dumps({"historian": topics, "surveyor": topics})
    if last["role"] == "tool":
        results = (json.loads(it["content"]) for it in messages if it["role"] == "tool")
        return json.dumps([record for result in results for record in result])
    name = tools[0]["function"]["name"]
    calls = [
        {"function": {"name": name, "arguments": {"topic": it}}} for it in last["content"].split()
    ]
    return {"role": "assistant", "tool_calls": calls}
