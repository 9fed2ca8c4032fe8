name: everyday-arithmetic
cases: cases.jsonl # each row has an input, a model's recorded output, and the expected answer
scorers:
  correct: number
  shows_working: {use: "style:shows_working"}
gate:
  scorers:
    correct: {mean: 0.8}
