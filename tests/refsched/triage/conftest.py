import sys
from pathlib import Path

# With `tests` on the path, its `refsched` folder would hide an editable install of the package.
sys.path.append(str(Path(__file__).parents[3] / "models"))
