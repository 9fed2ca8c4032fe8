name: dedupe
cases:
  - name: dict
    input: &task Write dedupe(values), which drops repeats and keeps the order.
    output: |
      def dedupe(values):
          return list(dict.fromkeys(values))
  - name: cached
    input: *task
    output: |
      from functools import cache

      def dedupe(values):
          return scan(tuple(values))

      @cache
      def scan(values):
          kept = []
          for value in values:
              if value not in kept:
                  kept.append(value)
          return kept
  - name: unordered
    input: *task
    output: |
      def dedupe(values):
          return list(set(values))
  - name: in-place
    input: *task
    output: |
      def dedupe(values):
          values[:] = dict.fromkeys(values)
          return values
scorers:
  fast:
    use: speedup
    with:
      scale: 1000
      check_scales: [0, 2]
      blocks: 8
      reference: |
        from random import Random

        def make_input(scale, seed):
            return Random(seed).choices(range(scale), k=scale)

        def dedupe(values):
            kept = []
            for value in values:
                if value not in kept:
                    kept.append(value)
            return kept
gate:
  per_case: {dict: 0.75}
