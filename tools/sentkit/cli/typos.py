"""The command `sentkit data typos`."""

import shlex
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from sentkit import api
from sentkit.cli import options
from sentkit.cli.console import print_json, print_line, print_table
from sentkit.cli.parameters import add_options

_MAX_PROPOSALS_SHOWN = 10


@add_options(api.propose_replacements)
def run_typos_command(
    posts: Annotated[list[Path], typer.Argument(metavar="POSTS...", help="Files of posts. They need no labels.")],
    output_path: Annotated[Path, typer.Option("--out", metavar="FILE", help="The .csv or .tsv file to write.")],
    overwrite: options.Overwrite = False,
    as_json: options.AsJson = False,
    **settings: Any,
) -> None:
    """Propose replacements for Chinese homophone typos.

    Review the file, then pass it to `sentkit train --replacements`. At most 100,000 posts are searched, each up to its
    1,000th character.
    """
    report = api.propose_replacements(posts, output_path, overwrite=overwrite, **settings)
    if as_json:
        print_json(asdict(report))
        return
    print_line(f"Distinct Chinese posts: {report.post_count}. Candidates verified: {report.candidate_count}.")
    if not report.proposals:
        print_line(f"Found no typo that is safe to replace in every context, so {output_path} has only its header.")
        return
    rows = [[item.old, item.new, str(item.old_count), item.example] for item in report.proposals[:_MAX_PROPOSALS_SHOWN]]
    print_table("Most frequent typos", ["old", "new", "count", "example"], rows)
    print_line(
        f"\nWrote {output_path}. Replacements: {len(report.proposals)}. Posts changed: {report.changed_post_count}.\n"
        f"Delete the rows that are wrong, then train with --replacements {shlex.quote(str(output_path))}"
    )
