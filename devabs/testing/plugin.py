"""The pytest plugin. It does nothing until a project opts in, with ``devabs = true`` or ``--devabs-backend``."""

import contextlib
import functools
import re
from collections.abc import Generator, Iterator
from typing import Any

import pytest

import devabs
from devabs.overrides import BackendStatus, DeviceOpOverrides, get_backend, registry
from devabs.testing.leftovers import STUCK, in_use, leftovers
from devabs.testing.needs import Needs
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
    config.pluginmanager.register(Summary(), "devabs-summary")  # It is idle unless the project has conformance tests.
    chosen = config.getoption("devabs_backend")
    if not (chosen or config.getini("devabs")):
        return
    for name in chosen:
        try:
            get_backend(name)
        except devabs.DevabsError as error:
            raise pytest.UsageError(f"--devabs-backend {name}: {error}") from error
    names = {*registry.known_names(), *(status.name for status in devabs.list_backends())}
    for name in sorted(names):
        config.addinivalue_line("markers", f"{name}: needs the devabs backend {name}")
    config.addinivalue_line("markers", "devabs(backend=None, capability=None, devices=1): what a test needs")
    config.pluginmanager.register(Backends(config, names, chosen), "devabs-backends")


class Backends:
    """The part of the plugin that only exists once a project has opted in."""

    def __init__(self, config: pytest.Config, names: set[str], chosen: list[str]) -> None:
        self._config, self._chosen = config, chosen
        self._installed = names
        self._lost: dict[str, str] = {}  # These are backends that keep raising, each with the test that caused it.

    @functools.cached_property
    def _usable(self) -> list[str]:
        return self._chosen or [status.name for status in devabs.list_backends() if status.available]

    def _needs(self, node: Any) -> Needs:
        declared = {re.split(r"[:(]", line)[0].strip() for line in self._config.getini("markers")}
        return Needs(node, self._installed | registry.loaded_names(), declared)

    def _why_not(self, name: str, needs: Needs, statuses: list[BackendStatus]) -> str | None:
        if self._chosen and name not in self._chosen:
            return f"{name} is not chosen by --devabs-backend"
        own = sorted((status for status in statuses if status.name == name), key=lambda status: not status.available)
        return needs.unmet_by(own[0]) if own else f"no backend named {name} is installed"

    def _backend_of(self, item: Any) -> str | None:
        given = getattr(getattr(item, "callspec", None), "params", {}).get("devabs_device")
        return given or next(iter(self._needs(item).backends), None)

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        needs = self._needs(metafunc.definition)
        if needs.is_marked and len(needs.backends) != 1 and "devabs_device" not in metafunc.fixturenames:
            metafunc.fixturenames.append("devabs_device")
        if "devabs_device" in metafunc.fixturenames:
            wanted = needs.backends or self._usable
            marked = [pytest.param(n, marks=[getattr(pytest.mark, n)] if n in self._installed else []) for n in wanted]
            metafunc.parametrize("devabs_device", marked, indirect=True)

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        statuses = functools.cache(devabs.list_backends)
        for item in items:
            needs = self._needs(item)
            if (name := self._backend_of(item)) and (reason := self._why_not(name, needs, statuses())):
                item.add_marker(pytest.mark.skip(reason=reason))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        with self._finishing(item):
            return (yield)

    @contextlib.contextmanager
    def _finishing(self, item: pytest.Item) -> Iterator[None]:
        """A device reports an error at the next wait, which must be this test's."""
        errors: list[Exception] = []
        try:
            yield
        finally:
            for name in (name for name in self._usable if name not in self._lost):
                errors += (found := list(leftovers(get_backend(name))))
                if len(found) == STUCK:
                    self._lost[name] = item.nodeid
        if errors:
            errors[0].add_note("Work that the test had queued raised this, at the wait after the test.")
            raise errors[0]

    @pytest.fixture
    def devabs_device(self, request: pytest.FixtureRequest, devabs_test: None) -> str:
        """Give each available backend's device in turn, which is current. Its tensors go on ``.torch_device``."""
        return devabs.current_device()

    @pytest.fixture(autouse=True)
    def devabs_test(self, request: pytest.FixtureRequest) -> Iterator[None]:
        """Make the test's device current, and check what the test and its fixtures leave behind."""
        name = self._backend_of(request.node)
        if name in self._lost:
            pytest.skip(f"{name} has raised on every wait since {self._lost[name]}")
        guard = devabs.device_guard(name) if name else contextlib.nullcontext()
        with self._leaking_nothing(), guard, self._finishing(request.node):
            yield

    @contextlib.contextmanager
    def _leaking_nothing(self) -> Iterator[None]:
        """Fail a test that leaves another device or stream current, and put them back."""
        device = devabs.current_device()
        backends = [get_backend(name) for name in self._usable if name not in self._lost]
        before = [(ops.current_device(), [ops.current_stream(i) for i in in_use(ops)]) for ops in backends]
        try:
            yield
        finally:
            now = devabs.current_device()
            leaks = [f"the current device was {device} and is {now}"] * (now != device)
            for ops, (index, streams) in zip(backends, before):
                leaks += [] if ops.name in self._lost else _put_back(ops, index, streams, says_device=now == device)
            if leaks:
                devabs.set_device(device)
        if leaks:
            pytest.fail(f"The test leaked state: {'; '.join(leaks)}. Use `with stream` and `with device_guard`.", False)


def _put_back(ops: DeviceOpOverrides, index: int, streams: list[Any], says_device: bool) -> list[str]:
    """Return what was not as it had been."""
    now = ops.current_device()
    leaks = [f"the current {ops.name} device was {index} and is {now}"] * (says_device and now != index)
    ops.set_device(index)
    for number, stream in zip(in_use(ops), streams):
        if ops.current_stream(number) != stream:
            leaks.append(f"another stream is current on {ops.name}:{number}")
            ops.set_stream(stream)
    ops.set_device(index)
    return leaks
