import elfprobe
from support import CUDA, WHEEL, cli, run, writers


def test_one_file_a_copy_that_tools_accept(tmp_path):
    cli("extract", WHEEL, "-o", tmp_path)
    cubins = sorted(path.read_bytes() for path in tmp_path.glob("*.cubin"))
    assert cubins == sorted(image.read() for image in elfprobe.open(WHEEL).walk(kind="cubin"))
    assert len(list(tmp_path.iterdir())) == len(cubins) + 2
    for path in tmp_path.glob("*.cubin"):
        assert "EXIT" in run("nvdisasm", path)
    assert all(b"\0" not in path.read_bytes() for path in tmp_path.glob("*.ptx"))


def test_kind_and_arch(tmp_path):
    assert (
        len(
            cli(
                "extract", WHEEL, "-o", tmp_path / "a/b", "--kind=cubin", "--arch=120"
            ).stdout.split()
        )
        == 2
    )


def test_nothing_is_written_outside_the_folder(tmp_path):
    names = ["../escape", "/tmp/absolute", "..", "a/x", "b/x", "-rf", "\x1b[2J", "n" * 400]
    (tmp_path / "w.zip").write_bytes(
        writers.zip_of(dict.fromkeys(names, (CUDA / "sm_90.cubin").read_bytes()))
    )
    cli("extract", tmp_path / "w.zip", "-o", tmp_path / "out")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "w.zip"]
    assert [path.is_file() for path in (tmp_path / "out").iterdir()] == [True] * len(names)


def test_overwrites_only_with_force_and_never_through_a_link(tmp_path):
    out, precious = tmp_path / "out", tmp_path / "precious"
    out.mkdir()
    precious.write_text("mine")
    (out / "zstd.fatbin.compute_80.ptx").symlink_to(precious)
    assert "--force" in cli("extract", CUDA / "zstd.fatbin", "-o", out, status=2).stderr
    assert len(list(out.iterdir())) == 1
    cli("extract", CUDA / "zstd.fatbin", "-o", out, "--force")
    assert precious.read_text() == "mine"
    assert ".entry" in (out / "zstd.fatbin.compute_80.ptx").read_text()
