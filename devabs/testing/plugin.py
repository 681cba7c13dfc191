"""The pytest plugin. It does nothing until a project opts in, with ``devabs = true`` or ``--devabs-backend``."""

import functools
from collections.abc import Iterator
from typing import Any

import pytest

import devabs
from devabs.overrides import BackendStatus, get_backend, registry
from devabs.overrides.contract import ALL_CAPABILITIES
from devabs.testing.summary import Summary


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addini("devabs", "Enable the devabs markers, the devabs_device fixture and the leak check.", type="bool")
    parser.getgroup("devabs").addoption(
        "--devabs-backend",
        action="append",
        default=[],
        metavar="NAME",
        help="Run devabs tests on this backend only, and fail if it is unavailable. May be repeated.",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(Summary(), "devabs-summary")  # idle unless the project has conformance tests
    chosen = config.getoption("devabs_backend")
    if not (chosen or config.getini("devabs")):
        return
    for name in chosen:
        try:
            get_backend(name)
        except devabs.DevabsError as error:
            raise pytest.UsageError(f"--devabs-backend {name}: {error}") from error
    names = registry.known_names()
    for name in names:
        config.addinivalue_line("markers", f"{name}: needs the devabs backend {name}")
    config.addinivalue_line("markers", "devabs(backend=None, capability=None, devices=1): what a test needs")
    config.pluginmanager.register(Backends(names, chosen), "devabs-backends")


def _as_list(value: Any) -> list[str]:
    return [] if value is None else [value] if isinstance(value, str) else list(value)


class Needs:
    """What the markers on a test ask for."""

    def __init__(self, node: Any, names: list[str]) -> None:
        self.backends: list[str] = []
        self.capabilities: list[str] = []
        self.devices = 1
        for marker in node.iter_markers():
            if marker.name == "devabs":
                self._add(node.nodeid, *marker.args, **marker.kwargs)
            elif marker.name in names:
                self._add(node.nodeid, marker.name, *marker.args, **marker.kwargs)

    def _add(self, test: str, backend: Any = None, capability: Any = None, devices: int = 1, **unknown: Any) -> None:
        if unknown:
            raise pytest.UsageError(f"{test}: the marker takes backend, capability and devices, not {min(unknown)}.")
        if typos := set(_as_list(capability)) - ALL_CAPABILITIES:
            raise pytest.UsageError(f"{test}: {min(typos)!r} is not one of {', '.join(sorted(ALL_CAPABILITIES))}.")
        self.backends += _as_list(backend)
        self.capabilities += _as_list(capability)
        self.devices = max(self.devices, devices)

    def unmet_by(self, status: BackendStatus) -> str | None:
        if status.reason:
            return f"{status.name} is unavailable: {status.reason}"
        if missing := [capability for capability in self.capabilities if capability not in status.capabilities]:
            return f"{status.name} lacks the capability {missing[0]}"
        if status.devices < self.devices:
            return f"{status.name} has {status.devices} of the {self.devices} devices needed"
        return None


class Backends:
    """The part of the plugin that only exists once a project has opted in."""

    def __init__(self, names: list[str], chosen: list[str]) -> None:
        self._names, self._chosen = names, chosen

    @functools.cached_property
    def _usable(self) -> list[str]:
        return self._chosen or [status.name for status in devabs.list_backends() if status.available]

    def _why_not(self, name: str, needs: Needs) -> str | None:
        if self._chosen and name not in self._chosen:
            return f"{name} is not chosen by --devabs-backend"
        statuses = sorted((s for s in devabs.list_backends() if s.name == name), key=lambda s: not s.available)
        return needs.unmet_by(statuses[0]) if statuses else f"no backend named {name} is installed"

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if "devabs_device" in metafunc.fixturenames:
            wanted = dict.fromkeys(Needs(metafunc.definition, self._names).backends or self._usable)
            marked = [pytest.param(n, marks=[getattr(pytest.mark, n)] if n in self._names else []) for n in wanted]
            metafunc.parametrize("devabs_device", marked, indirect=True)

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        why_not = functools.cache(lambda name, key: self._why_not(name, needs))
        for item in items:
            needs = Needs(item, self._names)
            key = (tuple(needs.capabilities), needs.devices)
            given = getattr(getattr(item, "callspec", None), "params", {}).get("devabs_device")
            if given or needs.backends:
                reasons = [why_not(name, key) for name in ([given] if given else needs.backends)]
            elif key != ((), 1):  # any one backend will do
                reasons = [why_not(name, key) for name in self._usable]
                reasons = reasons if all(reasons) else []
            else:
                continue
            if any(reasons):
                item.add_marker(pytest.mark.skip(reason="; ".join(filter(None, reasons))))

    @pytest.fixture
    def devabs_device(self, request: pytest.FixtureRequest) -> Iterator[str]:
        """Each available backend's device in turn, made current. Its tensors go on ``.torch_device``."""
        with devabs.device_guard(request.param):
            yield devabs.current_device()

    @pytest.fixture(autouse=True)
    def devabs_leak_check(self) -> Iterator[None]:
        """Fail a test that leaves another device or stream current, and put them back."""
        device = devabs.current_device()
        backends = [get_backend(name) for name in self._usable]
        before = [(ops.current_device(), [ops.current_stream(i) for i in _in_use(ops)]) for ops in backends]
        yield
        leaks = [f"the current device was {device} and is {devabs.current_device()}"] * (
            devabs.current_device() != device
        )
        for ops, (index, streams) in zip(backends, before):
            if (now := ops.current_device()) != index and not leaks:
                leaks.append(f"the current {ops.name} device was {index} and is {now}")
            ops.set_device(index)
            for number, stream in zip(_in_use(ops), streams):
                if ops.current_stream(number) != stream:
                    leaks.append(f"another stream is current on {ops.name}:{number}")
                    ops.set_stream(stream)
            ops.set_device(index)
        if leaks:
            devabs.set_device(device)
            pytest.fail(f"The test leaked state: {'; '.join(leaks)}. Use `with stream` and `with device_guard`.", False)


def _in_use(ops: Any) -> list[int]:
    """Asking for a real device's stream can make a context on it, so of those only the current one is checked."""
    return list(range(ops.device_count())) if ops.info.torch_device == "cpu" else [ops.current_device()]
