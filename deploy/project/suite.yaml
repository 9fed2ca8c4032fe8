name: capitals
cases: cases.jsonl
scorers:
  correct: contains
  brief: {use: "scorers:brief"}
gate:
  min: 1
