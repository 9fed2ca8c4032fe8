import re

from hypothesis import given
from hypothesis import strategies as st

from evals_orchestrator.web.charts import ChartColumn, ChartPoint, TrendChartBuilder


def build_chart(points):
    column_count = points[-1].column_index + 1
    columns = [ChartColumn(str(index), "passed", "/") for index in range(column_count)]
    builder = TrendChartBuilder()
    for column_index, scorer_key, *estimate, _ in points:
        builder.add_point("scorer", "default", column_index, scorer_key, estimate)
    return builder.build_charts(columns)[0]


def test_line_breaks_at_gap_and_scorer_key_change():
    keys_by_column = {0: "old", 1: "old", 3: "old", 4: "new"}
    chart = build_chart(
        [ChartPoint(index, key, 0.5, 0, 1) for index, key in keys_by_column.items()]
    )
    assert chart.series[0].line_path == "M10.0,50.0 30.0,50.0M70.0,50.0M90.0,50.0"
    assert chart.scorer_change_positions == [80]


@given(st.lists(st.lists(st.floats(0, 1), min_size=3, max_size=3).map(sorted), min_size=1))
def test_intervals_lie_within_plot_area(intervals):
    points = [
        ChartPoint(index, "k", mean, low, high) for index, (low, mean, high) in enumerate(intervals)
    ]
    chart = build_chart(points)
    coordinates = re.findall(r"-?[\d.]+", chart.series[0].band_path)
    assert all(0 <= float(coordinate) <= 100 for coordinate in coordinates)
    assert 2 <= len(chart.ticks) <= 5
    assert all(0 <= float(label) <= 1 for _, label in chart.ticks)


@given(st.lists(st.floats(-1e9, 1e9).map(lambda value: round(value, 9)), min_size=1))
def test_metric_values_lie_within_plot_area(values):
    builder = TrendChartBuilder()
    builder.declare_metric("offset", "ms")
    for index, value in enumerate(values):
        builder.add_point("offset", "default", index, "k", (value, None, None))
    [chart] = builder.build_charts([ChartColumn("", "passed", "/")] * len(values))
    coordinates = re.findall(r"-?[\d.]+", chart.series[0].band_path)
    assert all(0 <= float(coordinate) <= 100 for coordinate in coordinates)
    assert 2 <= len(chart.ticks) <= 5
