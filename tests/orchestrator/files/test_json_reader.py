import io
import json

from hypothesis import given
from hypothesis import strategies as st

from evals_orchestrator.files.json_reader import JsonCursor

JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda children: (
        st.lists(children, max_size=3) | st.dictionaries(st.text(), children, max_size=3)
    ),
    max_leaves=8,
)


@given(st.lists(JSON_VALUES, max_size=4), st.integers(1, 9), st.sampled_from([None, 1]))
def test_cursor_result_is_independent_of_read_size(items, read_size, indent):
    class ShortReadStream(io.StringIO):
        def read(self, size):
            return super().read(read_size)

    cursor = JsonCursor(ShortReadStream(json.dumps(items, indent=indent)))
    assert cursor.is_list_start()
    assert [cursor.read_value() for _ in cursor.iter_items()] == items
    assert not cursor.has_next_document()
