def test_metrics_report_results_errors_and_last_success(campaign_dashboard, shop_dashboard):
    metrics = campaign_dashboard.fetch_metrics()
    assert metrics["runs", "failed", "support"] == metrics["runs", "passed", "support"] == 2
    assert metrics["campaign_last_night_exit_code", "nightly"] == 1
    assert metrics["campaign_failing_cases", "nightly"] == 1
    assert metrics["campaign_overdue_nights", "nightly"] > 0
    success_timestamp = metrics["campaign_last_success_timestamp_seconds", "nightly"]
    assert 0 < success_timestamp < metrics["campaign_last_night_timestamp_seconds", "nightly"]
    metrics = shop_dashboard.fetch_metrics()
    assert metrics["last_run_regressions", "shop"] == 3
    assert metrics["last_run_errors", "inconclusive", "shop"] == 1
    assert metrics["last_run_errors", "failed_case", "shop"] == 1
    assert metrics["last_run_mean", "graded", "sizes", "small"] == 0.5
    assert ("last_run_regressions", "sizes") not in metrics
    assert ("fleet_up",) not in metrics
