"""The dashboard's pages for a run that stopped once its gate was decided."""

from evals_core import Case, Suite, Thresholds
from evals_orchestrator import Store, run
from tests.support.dashboard import DashboardServer, graded


def test_pages_show_the_verdict_and_only_the_cases_used(tmp_path):
    def run_suite(run_id, output, **options):
        cases = [Case(f"case-{index}", index, output=output) for index in range(60)]
        suite = Suite("shop", cases, [graded], gate=Thresholds(max_drop=0.1))
        return run(suite, store=tmp_path, run_id=run_id, processes=1, **options)

    baseline = run_suite("full", "kind words 1")
    run_suite("quick", "rude words 0", baseline=baseline, early_stop=True)
    with DashboardServer(Store(tmp_path)) as dashboard:
        assert "Stopped early after 25 of 60" in dashboard.get("run", run="quick").visible_text
        assert len(dashboard.get("cases", run="quick").case_names) == 25
        assert "failed quick" in dashboard.get("suite", name="shop").visible_text.lower()
