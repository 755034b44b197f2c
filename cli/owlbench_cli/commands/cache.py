"""`owlbench cache`."""

from typing import Annotated, Any

import typer

from owlbench._internal.text import format_bytes
from owlbench_cli.console import get_console, make_table, make_text, print_text
from owlbench_cli.options import CACHE_FLAG, add_flags

app = typer.Typer(help="Show or clear what owlbench keeps on disk.", no_args_is_help=True)


@app.command("list")
@add_flags(CACHE_FLAG)
def list_cache_parts(**options: Any) -> None:
    """Show the file count and size of each part of the cache."""
    from owlbench_server.cache_directory import CACHE_PARTS, get_cache_directory, iter_cache_files

    directory = get_cache_directory(options.get("cache"))
    table, total_bytes = make_table("Part", "Holds", "Files", "Size", text_column_count=2), 0
    for part, description in CACHE_PARTS.items():
        sizes = [path.stat().st_size for path in iter_cache_files(directory, part)]
        total_bytes += sum(sizes)
        table.add_row(*map(make_text, (part, description, f"{len(sizes):,}", format_bytes(sum(sizes)))))
    get_console().print(table)
    print_text(f"{format_bytes(total_bytes)} in {directory}")


@app.command("clear")
@add_flags(CACHE_FLAG)
def clear_cache(
    include_all: Annotated[
        bool, typer.Option("--all", help="Also delete converted models and downloaded data sets.")
    ] = False,
    **options: Any,
) -> None:
    """Delete the cached embeddings and training checkpoints. Files that owlbench did not write are kept."""
    from owlbench_server.cache_directory import CACHE_PARTS, clear_cache_part, get_cache_directory

    directory = get_cache_directory(options.get("cache"))
    freed_bytes = sum(
        clear_cache_part(directory, part)
        for part in (CACHE_PARTS if include_all else ("regions", "prompts", "training"))
    )
    print_text(f"Freed {format_bytes(freed_bytes)} in {directory}")
