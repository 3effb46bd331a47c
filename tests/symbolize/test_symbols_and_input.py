import json
import re
import shutil
import subprocess

import pytest

import elfprobe
from support import ELFPROBE, cli, cli_json, missing, run, tool


def functions(addresses, **options):
    return [
        each.frames[-1].function if each.frames else None
        for each in elfprobe.symbolize(addresses, **options)
    ]


def test_minidebuginfo(elf_case):
    address = elfprobe.open(elf_case("plain.so")).elf.find_symbol("private_fn").value
    assert functions([address + 1], image=elf_case("minidebug.so")) == ["private_fn"]


def test_ppc64_descriptors_without_dwarf(elf_case):
    (with_dwarf,) = elfprobe.symbolize(["outer"], image=elf_case("descriptors.so"))
    assert functions([with_dwarf.address], image=elf_case("descriptors_only.so")) == ["outer"]


@pytest.mark.parametrize(
    "name", ["plain.so", "unpacked.so", "aarch64-linux-gnu.cross.so", "i386-linux-gnu.cross.so"]
)
def test_plt_stubs_equal_objdump(elf_case, name):
    stubs = re.findall(r"(?m)^(\w+) <(\w+@plt)>", run("llvm-objdump-19", "-d", elf_case(name)))
    assert stubs
    assert functions([int(address, 16) + 4 for address, _ in stubs], image=elf_case(name)) == [
        n for _, n in stubs
    ]


def test_code_sections_that_share_a_name(elf_case):
    assert functions(["first+1", "second+1"], image=elf_case("same_names.o")) == ["first", "second"]
    assert "ambiguous" in elfprobe.symbolize([0], image=elf_case("same_names.o"))[0].reason


def test_a_miss_has_a_reason_and_the_batch_goes_on(elf_case):
    table = elfprobe.open(elf_case("plain.so")).elf.find_symbol("table").value
    lines = cli(
        "symbolize",
        "--json",
        "-e",
        elf_case("plain.so"),
        hex(table),
        "ffffffff",
        "nope+1",
        "?!",
        "public_fn",
    )
    reasons = [json.loads(line)["reason"] for line in lines.stdout.splitlines()]
    for reason, cause in zip(
        reasons, ["not in code", "outside", "named nope", "not an address"], strict=False
    ):
        assert cause in reason
    assert reasons[4:] == [None]


@pytest.mark.parametrize("name", ["busy", "busy_fixed"])
def test_what_people_paste(elf_case, name):
    path = elf_case(name)
    at = elfprobe.open(path).elf.find_symbol("_ZN4work4spinEl").value + 4
    bare = [
        hex(at),
        f"{at:X}",
        f"{at:#X}",
        f'"{at:#x}",',
        f"'{at:#x}'",
        "work::spin+4",
        "<work::spin(long)+4>",
        "1139 <_ZN4work4spinEl+0x4>",
        "work::spin(long)+0x4",
        "_ZN4work4spinEl+0x4",
    ]
    named = [
        f"{path}+{at:#x}",
        f"{path}(+{at:#x}) [0x5555deadbeef]",
        f"{path}(_ZN4work4spinEl+0x4)[0x5555deadbeef]",
        f"    #3 0x5555deadbeef in something(int) ({path}+{at:#x})",
    ]
    for options, lines in ((["-e", path], bare + named), ([], named)):
        answers = cli(
            "symbolize", *options, input="\ufeff" + "\r\n\r\n".join(lines)
        ).stdout.splitlines()
        assert len(answers) == len(lines)
        assert all(each.startswith(f"{at:#x} work::spin(long) at ") for each in answers)


@pytest.mark.parametrize("name", ["busy", "busy_fixed"])
def test_a_real_backtrace_and_its_live_process(elf_case, name):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([elf_case(name), "trace"], **pipes) as process:
        lines = [process.stdout.readline() for _ in range(3)]
        absolute = [int(re.search(r"\[(\w+)\]", line)[1], 16) for line in lines]
        assert functions(lines)[:2] == ["work::report()", "main"]
        assert functions(absolute, pid=process.pid) == functions(lines)
        (main,) = elfprobe.symbolize(["main"], pid=process.pid)
        assert 0 < absolute[1] - main.address < 100
        assert "not mapped" in cli("symbolize", "-p", process.pid, "0x10").stdout


def test_answers_without_waiting_for_more_input(elf_case):
    command = [*ELFPROBE, "symbolize", "--json", "-e", elf_case("plain.so")]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:
        for name in ("public_fn", "private_fn"):
            print(name, file=process.stdin, flush=True)
            assert json.loads(process.stdout.readline())["frames"][0]["function"] == name


@pytest.mark.parametrize(
    "text",
    [
        "public_fn 3\nprivate_fn+1\nprivate_fn 4\n0 2\n",
        "\ufeffaddress,count\r\npublic_fn,3\r\nprivate_fn+1,\r\n\r\nprivate_fn, 4\r\n0X0,2",
        '"public_fn";"3"\rprivate_fn+1\rprivate_fn\t4\r0;2\r',
    ],
)
def test_summary(elf_case, text):
    def rows(*options):
        document = cli_json(
            "symbolize", "--summary", "-e", elf_case("plain.so"), *options, input=text
        )
        return [(row["function"], row["samples"]) for row in document["symbols"]]

    assert rows() == [("private_fn", 5), ("public_fn", 3), (None, 2)]
    assert rows("-F", "p*", "-x", "private*") == [(None, 7), ("public_fn", 3)]


def test_a_bare_library_name_and_a_missing_debug_link(elf_case, tmp_path):
    assert elfprobe.symbolize(["libc.so.6(getpid+0) [0x1]"])[0].image == "libc.so.6"
    (result,) = elfprobe.symbolize([0], image=shutil.copy(elf_case("linked.so"), tmp_path))
    assert "linked.debug was not found" in result.reason


def test_a_line_that_is_no_sample_is_named(elf_case):
    assert (
        "line 2"
        in cli("symbolize", "--summary", "-e", elf_case("plain.so"), input="0 1\n0 1.5\n").stderr
    )


def test_the_perf_recipe(elf_case, tmp_path):
    record = [
        tool("perf"),
        "record",
        "-q",
        "-g",
        "-N",
        "-o",
        "perf.data",
        "-e",
        "cpu-clock:u",
        elf_case("busy"),
    ]
    if subprocess.run(record, cwd=tmp_path, capture_output=True).returncode:
        missing("permission to run perf")
    script = run(
        "perf",
        "script",
        "-G",
        "-i",
        "perf.data",
        "--show-mmap-events",
        "-F",
        "ip,dso",
        cwd=tmp_path,
    )
    rows = cli_json("symbolize", "--summary", input=script)["symbols"]
    report = run(
        "perf",
        "report",
        "-i",
        "perf.data",
        "-n",
        "--stdio",
        "--no-children",
        "-g",
        "none",
        "--sort=symbol",
        cwd=tmp_path,
    )
    samples = int(re.search(r"(\d+) +\[\.\] work::spin", report)[1])
    assert rows[0] == {"image": "busy", "function": "work::spin(long)", "samples": samples}


@pytest.mark.parametrize("line", ["address", "Total,5", "public_fn,1E+03", "0,1,2"])
def test_a_header_or_a_total_is_not_counted(elf_case, line):
    command = ["symbolize", "--summary", "-e", elf_case("plain.so")]
    done = cli(*command, input=f"public_fn,5.0\n{line}\n")
    assert "line 2 was skipped" in done.stderr
    assert done.stdout.split()[-4:-2] == ["5", "100.00%"]
    assert "no line was a sample" in cli(*command, input=line, status=2).stderr


def test_a_name_that_is_also_a_number(elf_case):
    (result,) = elfprobe.symbolize(["f65999"], image=elf_case("many_sections.o"))
    assert result.frames[0].function == "f65999"
