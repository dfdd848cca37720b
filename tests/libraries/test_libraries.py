from support.aliased import same_under_the_alias

test_deepagents = same_under_the_alias("libraries.deepagents_programs")
test_supervisor_and_swarm = same_under_the_alias("libraries.handoff_programs")
test_langmem_and_trustcall = same_under_the_alias("libraries.memory_programs")
test_ag_ui = same_under_the_alias("libraries.ag_ui_programs")
test_a_kill_repeats_no_finished_call = same_under_the_alias("libraries.killed_team_programs")
