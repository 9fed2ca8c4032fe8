name: support-agent
cases: cases.yaml
trials: 2
target:
  use: conversation
  with:
    assistant: {use: chat, with: {provider: main, model: gpt-4o-mini, system_file: prompt.md}}
    user: {provider: main, model: gpt-4o-mini, prompt: "You want: {{ input.goal }}"}
    tools: ["shop:get_order", "shop:refund_order"]
    state: input.orders
    max_turns: 10
scorers:
  orders: {use: json_fields, fields: {output: transcript.state}}
  tools: {use: judge, with: {provider: main, model: gpt-4o-mini, rubric: tool_use}}
gate:
  mean: 0.9
  scorers:
    orders: {min: 1}
providers:
  main: {api: openai}
max_cost_usd: 1
