from pathlib import Path

from cfr_ray.runtime import temporary
from cfr_ray.runtime.private_home import private_environment


def test_a_run_deletes_abandoned_folders_and_no_others(tmp_path, monkeypatch):
    monkeypatch.setattr(temporary, "_ROOT", tmp_path)
    with private_environment() as live:
        for name in ("cfr-abandoned/in-use", "cfr-the-users-own/notes"):
            (tmp_path / name).parent.mkdir()
            (tmp_path / name).touch()
        with private_environment():
            assert Path(live["HOME"]).is_dir()
    assert [folder.name for folder in tmp_path.iterdir()] == ["cfr-the-users-own"]
