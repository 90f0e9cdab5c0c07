# @package _global_
# The defaults, with room for an agent on real SWE or Harbor tasks. Name the tasks and the model.
harness:
  max_turns: 50
  max_turn_tokens: 4096
  max_context_tokens: 32768  # Or the model's window, if that is shorter.
  max_observation_chars: 8000
  max_format_errors: 3
  command_timeout: 300
