"""The markers, the fixture and the leak check, in projects of their own."""

import pytest

import devabs

HOSTS = "cpu", "sim", "sycl"
PROJECT = """
    import pytest, devabs

    @pytest.mark.cpu
    def test_cpu(): pass

    @pytest.mark.ipex
    def test_absent(): assert False

    @pytest.mark.sim(devices=3)
    def test_too_few(): assert False

    @pytest.mark.devabs(backend=["cpu", "sim"], capability="capture")
    def test_capability(devabs_device): assert devabs_device == devabs.current_device() == "sim:0"

    def test_each(devabs_device): assert devabs.Stream().device == devabs_device

    def test_leaks_a_stream(): devabs.set_stream(devabs.Stream("sim:1"))

    def test_leaks_a_device(): devabs.set_device("sim:1")

    def test_after_the_leaks():
        assert devabs.current_device() == "cpu" and devabs.current_stream("sim:1") == devabs.default_stream("sim:1")
"""


@pytest.fixture(autouse=True)
def no_accelerators(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("ONEAPI_DEVICE_SELECTOR", "*:cpu")


@pytest.mark.parametrize("workers", ["0", "2"])
def test_markers_fixture_and_leaks(workers, pytester):
    pytester.makeini("[pytest]\ndevabs = true")
    pytester.makepyfile(PROJECT)
    result = pytester.runpytest_subprocess("--strict-markers", "-rs", "-n", workers)
    each = sum(status.available and status.name in HOSTS for status in devabs.list_backends())
    result.assert_outcomes(passed=5 + each, skipped=3, errors=2)
    reasons = ["ipex is unavailable: *", "sim has 2 of the 3 devices needed", "cpu lacks the capability capture"]
    leaks = ["*another stream is current on sim:1*", "*the current device was cpu:0 and is sim:1*"]
    result.stdout.fnmatch_lines_random([f"SKIPPED*{reason}" for reason in reasons] + leaks)


def test_the_flag_opts_in_and_chooses(pytester):
    pytester.makepyfile(PROJECT)
    result = pytester.runpytest_subprocess("--strict-markers", "--devabs-backend", "sim", "-m", "sim or cpu")
    result.assert_outcomes(passed=2, skipped=3)
    result = pytester.runpytest_subprocess("--devabs-backend", "ipex")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines(["*--devabs-backend ipex: The 'ipex' backend is unavailable*"])


def test_other_projects_are_left_alone(pytester):
    pytester.makepyfile("""
        import sys, pytest

        @pytest.mark.cuda
        def test_their_own_marker(): assert "torch" not in sys.modules
    """)
    pytester.runpytest_subprocess().assert_outcomes(passed=1)


def test_a_conformance_run_skips_an_absent_device_and_no_other_whole(pytester):
    pytester.makepyfile("""
        from devabs.testing import Conformance

        class TestAbsent(Conformance):
            backend = "ipex"

        class TestPresent(Conformance):
            backend = "cpu"
    """)
    result = pytester.runpytest_subprocess("-k", "TestAbsent")
    assert result.ret == pytest.ExitCode.OK and set(result.parseoutcomes()) == {"skipped", "deselected"}
    result.stdout.fnmatch_lines(["not run: ipex is unavailable*"])
    result = pytester.runpytest_subprocess("-k", "TestPresent and capture")
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    result.stdout.fnmatch_lines(["Every conformance test was skipped*"])


def test_a_marker_sets_the_device_and_an_error_stays_with_its_test(pytester):
    pytester.makeini("[pytest]\ndevabs = true\nmarkers = elsewhere: a plugin that is not installed")
    pytester.makepyfile("""
        import pytest, devabs
        from devabs.overrides import get_backend
        seen = []

        @pytest.mark.sim
        def test_is_current(): assert devabs.current_device() == "sim:0"

        @pytest.mark.devabs(backend=["cpu", "sim", "ipex", "elsewhere"])
        def test_list(): seen.append(devabs.current_device())

        @pytest.mark.devabs(capability="observe")
        def test_capability(): seen.append(devabs.current_device())

        def test_they_ran_on_each(): assert seen == ["cpu:0", "sim:0", "sim:0"]

        @pytest.mark.sim
        def test_queues_two_errors():
            for _ in range(2):
                devabs.Stream().launch(lambda: 1 / 0)

        @pytest.fixture
        def queues_an_error():
            yield
            devabs.Stream("cpu").launch(lambda: [][0])

        def test_whose_fixture_does(queues_an_error): pass

        def test_the_next(): devabs.synchronize("sim"), devabs.synchronize("cpu")

        @pytest.mark.sim
        def test_loses_the_device(): get_backend("sim").synchronize_device = lambda index: {}["lost"]

        @pytest.mark.sim
        def test_needs_it(): assert False

        def test_does_not(): pass
    """)
    result = pytester.runpytest_subprocess("--strict-markers", "-rfEs")
    assert [result.parseoutcomes()[outcome] for outcome in ("passed", "failed", "errors")] == [8, 2, 1]
    result.stdout.fnmatch_lines_random(
        [
            "FAILED*test_queues_two_errors*",
            "ERROR*test_whose_fixture_does*",
            "FAILED*test_loses_the_device*",
            "SKIPPED*sim has raised on every wait since*test_loses_the_device",
        ]
    )


@pytest.mark.parametrize(
    ("marker", "said"),
    [
        ("devabs(backend='cdua')", "no backend is named 'cdua'"),
        ("cdua", "no backend is named 'cdua'"),
        ("cpu(capability='captur')", "'captur' is not one of"),
    ],
    ids=["backend", "marker", "capability"],
)
def test_a_misspelling_is_an_error(marker, said, pytester):
    pytester.makeini("[pytest]\ndevabs = true")
    pytester.makepyfile(f"import pytest\n@pytest.mark.{marker}\ndef test(): pass")
    result = pytester.runpytest_subprocess()
    assert result.ret not in (0, 5) and said in result.stdout.str() + result.stderr.str()
