"""Writes a checkpoint for each line of the input, and answers with null or a traceback."""

import importlib
import json
import os
import sys
import traceback
from pathlib import Path

# The libraries print as they work.
replies = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)

for line in sys.stdin:
    module, paths, format, group_size = json.loads(line)
    error = None
    try:
        importlib.import_module(f"in_tool.{module}").write(*map(Path, paths), format, group_size)
    except Exception:
        error = traceback.format_exc()
    print(json.dumps(error), file=replies, flush=True)
