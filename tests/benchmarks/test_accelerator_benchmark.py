"""`python -m benchmarks.accelerator` in its tiny mode. Nothing here depends on a measured time."""

import json

import jax
import pytest

import jlogp
from benchmarks import accelerator, accelerator_checks, accelerator_jobs


def rows_of(job):
    rows = []
    accelerator_jobs.run(job, accelerator.TINY_SHAPE, True, rows.append)
    return rows


def test_the_command_writes_json_and_tables(tmp_path, capsys):
    accelerator.main(["--tiny", "--jobs", "limits", "--output", str(tmp_path / "out.json")])
    jobs = json.loads((tmp_path / "out.json").read_text())["jobs"]
    assert [row["name"] for row in jobs["limits"]["rows"]] == ["matmul", "copy"]
    assert {"check/xla", "check/functions", "time/main", "compile"} < set(jobs["device"]["rows"][0]["jobs"])
    assert "TFLOP/s" in capsys.readouterr().out


def test_a_job_past_its_limit_is_reported(tmp_path, capsys):
    with pytest.raises(SystemExit, match="1"):
        accelerator.main(["--tiny", "--job-seconds", "0.01", "--output", str(tmp_path / "out.json")])
    assert "timed out" in capsys.readouterr().out


@pytest.mark.parametrize(
    "job",
    [
        "check/xla",
        "check/mosaic_gpu",
        "check/functions",
        "time/main",
        "time/others",
        "time/rows",
        "time/array",
        "compile",
    ],
)
def test_every_kind_of_job(job):
    if "mosaic_gpu" in job and jax.__version_info__ < (0, 11, 2):
        pytest.skip("the kernel needs jax 0.11.2")
    rows = rows_of(job)
    assert rows and not [row for row in rows if "failure" in row]
    assert rows[0]["name"] in accelerator.report({job: {"rows": rows, "status": "passed", "seconds": 1}})


def test_a_wrong_result_fails_its_check(monkeypatch):
    token_stats = jlogp.token_stats
    monkeypatch.setattr(
        jlogp, "token_stats", lambda *args, **options: token_stats(*args, **options | {"temperature": 1})
    )
    case = accelerator_checks.Case("array", (5, 8, 70), "trained", softcap=1e9, temperature=1.001)
    assert "failure" in next(accelerator_checks.run(case, "xla"))
