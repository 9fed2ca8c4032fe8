name: handbook
cases: cases.jsonl
target:
  use: app:answer_question
  with: {provider: main, model: assistant}
execute: workers
scorers:
  faithfulness:
    use: faithfulness
    with: {provider: main, model: judge}
    fields: {output: output.answer, context: output.contexts}
  recall:
    use: context_recall
    with: {provider: main, model: judge}
    fields: {context: output.contexts}
  precision:
    use: context_precision
    with: {provider: main, model: judge}
    fields: {context: output.contexts}
gate:
  scorers:
    faithfulness: {mean: 0.9}
    recall: {mean: 0.8}
    precision: {mean: 0.7}
providers:
  main: {base_url: "http://127.0.0.1:8000/v1"}
