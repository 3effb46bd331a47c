"""`elfprobe inspect`"""

from __future__ import annotations

import argparse
from collections.abc import Iterator

from elfprobe._cli import options
from elfprobe._cli.inputs import Inputs
from elfprobe._cli.views import ElfTableView, KernelView, LibraryView, View
from elfprobe._report.json import document

EXAMPLE = "elfprobe inspect torch.whl -k --arch sm_90 --sort spills --top 10"

_ELF_TABLES = {
    "sections": "-S",
    "segments": "-l",
    "symbols": "-s",
    "dynamic": "-d",
    "relocations": "-r",
    "notes": "-n",
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "inputs", nargs="+", metavar="INPUT", help="a directory, wheel, library, image or locator"
    )
    parser.add_argument("-k", "--kernels", action="store_true", help="list every GPU kernel")
    for name, flag in _ELF_TABLES.items():
        subject = "dynamic entries" if name == "dynamic" else name
        parser.add_argument(flag, f"--{name}", action="store_true", help=f"list the ELF {subject}")
    options.add_arch(parser, "only device code built for this architecture")
    options.add_name_filters(parser, "kernels or symbols")
    parser.add_argument(
        "--sort",
        metavar="KEY",
        help="order by name, or largest first by size; kernels also by "
        "registers, stack, shared, constant, threads or spills",
    )
    parser.add_argument(
        "--top", type=options.count, metavar="N", help="only the first N rows; implies --sort size"
    )
    options.add_demangle(parser)
    options.add_output(parser, ".json", ".txt")
    parser.add_argument(
        "-v", "--verbose", action="store_true", help="show every image's locator, and whole names"
    )


def run(args: argparse.Namespace) -> int:
    inputs = Inputs(args.inputs)
    views: list[View] = [
        ElfTableView(args, inputs, name) for name in _ELF_TABLES if getattr(args, name)
    ]
    if args.kernels or (not views and (args.include or args.exclude)):
        views.insert(0, KernelView(args, inputs))
    views = views or [LibraryView(args, inputs)]

    def text() -> Iterator[str]:
        for index, view in enumerate(views):
            yield from [""] if index else []
            yield from view.text()

    def json() -> Iterator[str]:
        return document({view.key: view.rows() for view in views} | {"errors": inputs.error_rows()})

    options.emit(args, {".txt": text, ".json": json}, always_print=False)
    return inputs.status
