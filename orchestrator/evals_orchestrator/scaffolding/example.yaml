name: starter

# Each case holds the output to score. To read them from a file instead: `cases: cases.jsonl`.
cases:
  - name: addition
    input: What is 17 + 25?
    expected: 42
    output: 17 + 25 = 42
  - name: thousands
    input: How many metres are there in 12 kilometres?
    expected: 12000
    output: There are **12,000** metres.
  - name: below zero
    input: It is 3 degrees, and cools by 11. What is the temperature?
    expected: -8
    output: It is now -8 degrees.

# To call your own function for each output instead: `target: {use: "app:answer"}`.
target: {recorded: output}

# `evalfleet scorers` lists the built-in ones. Your own are named as `use: "module:function"`.
scorers:
  correct: number
  brief: {use: length, with: {max: 200}}

# The run fails, with exit code 1, when a mean score is lower.
gate:
  scorers:
    correct: {mean: 0.9}
    brief: {mean: 1}
