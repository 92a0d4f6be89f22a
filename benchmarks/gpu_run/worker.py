"""A child process: runs its part of one stage, and tells the supervisor as it goes."""

from __future__ import annotations

import faulthandler
import importlib
import json
import os
import re
import signal
import sys
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

Fields = dict[str, Any]
"""An item's result. Its "status" is "passed" unless it says otherwise."""
Items = Mapping[str, Callable[[Any], Fields]]
"""Each takes the `Card`."""


class Worker:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.order = json.loads((folder / "order.json").read_text(encoding="utf-8"))
        self._began = time.monotonic()

    def choose(self, names: Sequence[str], groups: Sequence[object] = ()) -> list[str]:
        """This worker's share of the items. Those of one group go to one worker."""
        index, count = self.order["shard"]
        group_of = dict(zip(names, groups or names, strict=True))
        wanted = [name for name in names if re.search(self.order["only"], name)]
        ours = list(dict.fromkeys(group_of[name] for name in wanted))[index::count]
        left = [x for x in wanted if group_of[x] in ours and x not in self.order["finished"]]
        self._send({"items": left})
        return left

    def begin(self, name: str) -> None:
        print(f"--- {name}")
        self._began = time.monotonic()
        self._send({"name": name, "status": "running"})

    def finish(self, name: str, fields: Fields) -> None:
        """Send a result. If the item has spoilt this process, leave the rest to a new one."""
        seconds = round(time.monotonic() - self._began, 2)
        self._send({"name": name, "status": "passed", "seconds": seconds} | fields)
        if fields.get("status") == "failed" and not _is_process_sound():
            _leave()

    def run_items(self, items: Items) -> None:
        from card import open_card

        for name in self.choose(list(items)):
            self.begin(name)
            try:
                with open_card() as card:
                    fields = items[name](card)
            except Exception as error:
                note = f"{type(error).__name__}: {error}".partition("\n")[0][:300]
                fields = {"status": "failed", "note": note, "details": traceback.format_exc()}
            self.finish(name, fields)

    def _send(self, event: Fields) -> None:
        with (self.folder / "events").open("a", encoding="utf-8") as file:
            file.write(json.dumps(event, default=str) + "\n")


def _is_process_sound() -> bool:
    return "torch" not in sys.modules or importlib.import_module("card").is_process_sound()


def _leave() -> NoReturn:
    """At once: the destructors of a broken CUDA context can hang."""
    os._exit(0)


if __name__ == "__main__":
    # A copy of the descriptor, because pytest redirects the original.
    faulthandler.enable(stacks := os.dup(2))
    faulthandler.register(signal.SIGTERM, stacks, chain=True)
    worker = Worker(Path(sys.argv[1]))
    importlib.import_module(worker.order["module"]).run(worker)
    _leave()
