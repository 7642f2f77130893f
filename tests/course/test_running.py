"""Submissions in real kernels: every way to fail, the limits, and an interruption."""

import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.course.toy import DOUBLE, SQUARE, cell

ROOT = Path(__file__).parents[2]
PATIENCE = 120  # seconds: a limit for a hang


def is_running(pid):
    import psutil

    return psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE


def test_each_way_to_fail_has_its_status_and_costs_only_its_own_points(room, tmp_path):
    (room.source / "data.txt").write_text("from the master")
    spawn = (
        f"import subprocess; open({str(tmp_path / 'pid')!r}, 'w').write(str(subprocess.Popen(['sleep', '999']).pid))"
    )
    noisy = f"assert open('data.txt').read() == 'from the master'\n{spawn}\nprint('x' * 10**7)\n%config\n{DOUBLE}"
    room.hand_in(
        {
            "noisy.ipynb": room.notebook(noisy),
            "half.ipynb": room.notebook(square="def square(x):\n    return 2 * x"),
            "asks.ipynb": room.notebook("exit()\ninput()"),
            "dies.ipynb": room.notebook("def double(x):\n    os._exit(3)"),
            "greedy.ipynb": room.notebook(square=f"x = b'x' * 2**30\nimport time; time.sleep(99)\n{SQUARE}"),
            "loops.ipynb": room.notebook("def double(x):\n    import time; time.sleep(999)"),
            "cut off.ipynb": room.notebook()[:200],
        }
    )
    assert room.grade(room.inbox, "--cell-timeout", 6, "--memory", 400, "--jobs", 3) == {
        "noisy": ("correct", 10),  # stderr and a last value of 0 cost nothing either
        "half": ("wrong", 5),
        "asks": ("wrong", 7),
        "dies": ("crashed", 7),
        "greedy": ("crashed", 3),
        "loops": ("timed_out", 7),
        "cut off": ("corrupt", 0),
    }
    assert "more than 400 MiB" in room.rows()["greedy"]["note"] and "double-visible" in room.rows()["loops"]["note"]
    assert "try a negative" in room.feedback("half") and "731" not in room.feedback("half")
    assert "StdinNotImplementedError" in room.feedback("asks")
    assert not is_running(int((tmp_path / "pid").read_text()))


def test_checks_that_hang_leave_time_for_the_last_and_only_looser_limits_run_them_again(room, tmp_path):
    import threading

    from kernelbook._course.ledger import Ledger
    from kernelbook._course.master import Cell
    from kernelbook._course.runner import Outcome, _allowance, run
    from kernelbook._course.watchdog import Limits

    limits, ledger = Limits(1, 999, 999), Ledger(tmp_path)
    cells = [Cell("while True: print(1)", "endless"), *[Cell("pass", "later", 1)] * 9]
    outcomes = run(cells, {}, limits, threading.Event())
    assert [(outcome.status, outcome.score) for outcome in outcomes] == [("timed_out", 0)] * 10
    ledger.save_outcomes("run", limits, outcomes)
    assert [ledger.outcomes("run", Limits(n, 999, 999)) for n in (0.5, 1, 2)] == [outcomes, outcomes, None]

    end, limits = time.monotonic() + 2000, Limits(2000, 600, 999)
    shares = [_allowance(cells, 1, [Outcome(first)], end, limits) for first in ("correct", "timed_out")]
    assert shares == pytest.approx([600, 200], rel=0.1)


def test_an_interrupted_grading_leaves_no_kernel_and_goes_on_where_it_stopped(room, tmp_path):
    log, gate = tmp_path / "log", tmp_path / "gate"

    def noting(name, wait):
        code = f"open({str(log)!r}, 'a').write(f'{name} {{os.getpid()}} ')\nimport time\n"
        code += f"while {wait} and not os.path.exists({str(gate)!r}): time.sleep(0.1)"
        return room.notebook(edit=lambda notebook: notebook["cells"].append(cell(code)))

    room.hand_in({"first.ipynb": noting("first", False), "second.ipynb": noting("second", True)})
    command = [sys.executable, "-m", "kernelbook", "course", "grade", room.course, "toy", room.inbox, "--jobs", "1"]
    with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True) as grading:
        try:
            deadline = time.monotonic() + PATIENCE
            while not (log.exists() and len(log.read_text().split()) == 4):
                assert grading.poll() is None and time.monotonic() < deadline
                time.sleep(0.1)
            assert room.command("grade", "toy", room.inbox) == 2  # one at a time
        finally:
            grading.send_signal(signal.SIGTERM)
        assert grading.wait(PATIENCE) == 130 and "goes on from here" in grading.stderr.read()
    assert not is_running(int(log.read_text().split()[3]))

    gate.touch()
    assert room.grade() == {"first": ("correct", 10), "second": ("correct", 10)}
    assert log.read_text().split()[::2] == ["first", "second", "second"]


@pytest.mark.parametrize("option", [("--jobs", 0), ("--timeout", "nan"), ("--memory", -1), ("--fresh",)])
def test_a_senseless_option_is_refused(room, option, capsys):
    assert room.command("grade", "toy", *option) == 2
    assert option[0] in capsys.readouterr().err
