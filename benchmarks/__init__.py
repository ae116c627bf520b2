"""Speed, memory and endurance, measured on real servers."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parent.parent / "tests"))  # for the tests' own way of starting servers
