from support.aliased import same_under_the_alias

test_an_agent_does_the_same_as_on_langgraph = same_under_the_alias("libraries.agent_programs")
