"""Writes a tiny, unfinished run folder for each script that has none yet. A fixture is never rewritten.

python tests/make_fixtures.py
"""

import os
import socket
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from harness import FIXTURES, OURS

FIXTURES.mkdir(parents=True, exist_ok=True)
os.chdir(FIXTURES)  # so that config.json holds relative paths
os.environ["MINARI_DATASETS_PATH"] = "."
socket.gethostname = lambda: "fixture"  # TensorBoard puts it in its file names

for script in OURS:
    if not Path(script.name).exists():
        flags = script.known(norm_obs=True, buffer_size=24, conv_channels=1, frame_stack=2)
        flags |= {"screen_size": 16} if script.name == "sac_ae" else {}
        script.train(script.name, stop_at=40, eval_every=32, **flags)
        Path(script.name, ".lock").unlink(missing_ok=True)
