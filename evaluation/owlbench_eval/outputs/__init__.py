"""The rule for output files, which every command that writes applies. See docs/commands.md.

owlbench replaces, moves or deletes only files that it wrote and that are unchanged since. Any other file in
the way raises `InvalidInputError` before the work starts, unless `overwrite` is true. An input is never
replaced. Expensive results are archived, not deleted. One command at a time writes to an output.

Enter `open_output_directory` or `vocabulary_file.open_vocabulary_file` before the work, and save inside the
block. `report.open_report_directory` builds on the first.
"""

from owlbench_eval.outputs.directory import OutputDirectory, open_output_directory

__all__ = ["OutputDirectory", "open_output_directory"]
