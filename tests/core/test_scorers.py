"""The key and label of a declared scorer."""

from evals_core.declaration import compute_declaration_key


def test_scorer_key_matches_published_vector():
    key = compute_declaration_key("evals/agent/suite/contract", "1", None)
    assert key == "f1fb8c27c298cb74e475fbda7e0607391c75a85dd749739ba25c895fc8fa3ecf"


def test_scorer_key_covers_id_version_and_config_but_not_name_or_timeout(prefix_scorer):
    assert prefix_scorer.replace(name="other", timeout=1).key == prefix_scorer.key
    copies = [prefix_scorer.replace(id="x"), prefix_scorer.replace(version="2")]
    scorers = [prefix_scorer, *copies, prefix_scorer.using(word="Hi")]
    assert len({declaration.key for declaration in scorers}) == 4


def test_scorer_remains_callable_and_has_readable_label(prefix_scorer):
    assert (prefix_scorer("Hello"), prefix_scorer.using(word="Hi")("Hello")) == (True, False)
    assert prefix_scorer.label == f"polite ({prefix_scorer.key[:8]})"
    assert prefix_scorer.replace(name="").label == prefix_scorer.key
