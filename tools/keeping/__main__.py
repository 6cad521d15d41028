import argparse
import contextlib
import json
import logging
import sqlite3
import tempfile
from pathlib import Path

from tests.support.kept import KEPT, Witness
from tests.support.stored import stored_fields
from tools.keeping import story


def main() -> None:
    parser = argparse.ArgumentParser("tools/keep-ledger")
    parser.add_argument("name", metavar="NAME", help="the release, such as 0.1.0")
    name = parser.parse_args().name
    logging.disable()  # the story's mishaps are meant
    rows, answers = KEPT / f"{name}.sql", KEPT / f"{name}.jsonl"
    if rows.exists():
        parser.error(f"{rows} exists, and a kept ledger is never written again")
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "ledger.db")
        with Witness(f"sqlite:///{file}", story.BEGINNING) as writer:
            repeats = story.tell(writer)
            # Before it closes, as a worker that is killed leaves it.
            with contextlib.closing(sqlite3.connect(file)) as database:
                dump = "".join(f"{statement}\n" for statement in database.iterdump())
            asked = [
                {"at": writer.now, "call": call, "arguments": arguments}
                | {"answer": writer.ask(call, arguments)}
                for call, arguments in (*story.questions(writer), *repeats)
            ]
    rows.write_text(dump)
    rows.with_suffix(".fields").write_text("".join(f"{one}\n" for one in sorted(stored_fields())))
    answers.write_text("".join(f"{json.dumps(one)}\n" for one in asked))
    print(f"Wrote {rows}, and {len(asked)} answers beside it.")


main()
