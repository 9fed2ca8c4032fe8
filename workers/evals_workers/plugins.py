"""The scorers, targets and case file formats that installed packages register by entry point.

Nothing calls this module for a name that is built in, so other suites never scan the packages.
"""

from typing import Literal

from evals_core.errors import InvalidSuiteError

PluginGroup = Literal["evalfleet.scorers", "evalfleet.targets", "evalfleet.formats"]


def list_plugin_names(group: PluginGroup) -> list[str]:
    """Return the sorted names in `group`, without importing any plugin."""
    from importlib.metadata import entry_points  # start-up time

    return sorted(entry_points(group=group).names)


def find_plugin(group: PluginGroup, name: str) -> tuple[str, str] | None:
    """Return the module and the attribute that a package registers as `name`, if any does.

    Raises:
        InvalidSuiteError: If packages register different objects, or one that has no attribute.
    """
    from importlib.metadata import entry_points  # start-up time

    values = sorted({entry.value for entry in entry_points(group=group, name=name)})
    if len(values) > 1:
        message = f'"{name}" is registered in {group} as both {" and ".join(values)}.'
        raise InvalidSuiteError(f"{message} Uninstall all but one of their packages.")
    if not values:
        return None
    module_name, _, attribute = map(str.strip, values[0].partition("[")[0].partition(":"))
    if not attribute.isidentifier():
        message = f'"{name}" is registered in {group} as "{values[0]}", not as module:function.'
        raise InvalidSuiteError(f"{message} Correct the package's entry point.")
    return module_name, attribute
