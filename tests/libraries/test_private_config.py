from support.aliased import same_under_the_alias

test_a_config_reaches_what_it_does_on_langgraph = same_under_the_alias(
    "libraries.private_config_programs"
)
