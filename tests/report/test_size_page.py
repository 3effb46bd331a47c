import pytest

from elfprobe._cli.main import main
from elfprobe._report import html
from support import CUDA, WHEEL, cli, writers
from support.browser import page_of


@pytest.mark.parametrize("largest_plain", [0, 1 << 20], ids=["gzip", "plain"])
def test_zoom_search_and_sort(tmp_path, monkeypatch, largest_plain):
    monkeypatch.setattr(html, "_LARGEST_PLAIN", largest_plain)
    assert main(["inspect", str(WHEEL), "-o", str(tmp_path / "report.html")]) == 0
    with page_of(tmp_path / "report.html") as page:
        architectures, kernels = page.locator("section").all()
        assert architectures.locator("tbody tr").count() == 4
        assert kernels.locator("tbody tr").count() == 22

        kernels.locator("input").fill("SCALE sm_90")
        assert kernels.locator("tbody tr").count() == 2
        kernels.locator("input").fill("")
        kernels.get_by_text("Spills", exact=True).click()
        assert kernels.locator("tbody td.name").first.inner_text() == "spilling"

        page.locator("#picture div", has_text="libkernels.so").click(position={"x": 9, "y": 9})
        assert "libkernels.so" in page.locator("#path").inner_text()
        assert "libhost.so" not in page.locator("#picture").inner_text()
        page.locator("#path button").first.click()
        assert "libhost.so" in page.locator("#picture").inner_text()


def test_names_stay_text(tmp_path):
    hostile = "</script><img src=x>"[:17]
    cubin = (CUDA / "sm_90.cubin").read_bytes().replace(b"reverse_in_shared", hostile.encode())
    (tmp_path / "<b>.zip").write_bytes(writers.zip_of({"<!--<script>": cubin}))
    cli("inspect", tmp_path / "<b>.zip", "-o", tmp_path / "report.html")
    with page_of(tmp_path / "report.html") as page:
        assert hostile in page.locator("td.name").all_inner_texts()
        assert page.locator("img, b").count() == 0
